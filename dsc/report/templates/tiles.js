// Draws each map's values over its image. The rows of the table define the names and colours.
const buttons = new Map([...document.querySelectorAll("#shares button")].map((b) => [Number(b.value), b]));
const opacity = document.getElementById("opacity");
const DIMMED = [0, 0, 0, 170];
const maps = [];
let selectedValue = 0; // 0 shows every class

function parseColour(button) {
  const hex = button.querySelector("rect").getAttribute("fill");
  return [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));
}

function drawMaps() {
  const alpha = Math.round(2.55 * opacity.value);
  const palette = new Uint8Array(4 * 2 ** 16);
  for (const [value, button] of buttons) {
    const isShown = !selectedValue || value === selectedValue;
    palette.set(isShown ? [...parseColour(button), alpha] : DIMMED, 4 * value);
  }
  const colours = new Uint32Array(palette.buffer);
  for (const { canvas, values } of maps) {
    const image = new ImageData(canvas.width, canvas.height);
    const pixels = new Uint32Array(image.data.buffer);
    for (let index = 0; index < values.length; index++) pixels[index] = colours[values[index]];
    canvas.getContext("2d").putImageData(image, 0, 0);
  }
}

function toggleClass(value) {
  selectedValue = value === selectedValue ? 0 : value;
  for (const [other, button] of buttons) button.setAttribute("aria-pressed", other === selectedValue);
  drawMaps();
}

async function loadMap(canvas) {
  const bytes = Uint8Array.from(atob(canvas.dataset.values), (character) => character.charCodeAt(0));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  const values = new Uint16Array(await new Response(stream).arrayBuffer());
  const getValueAt = ({ offsetX, offsetY }) => {
    const column = Math.min(Math.floor((offsetX * canvas.width) / canvas.clientWidth), canvas.width - 1);
    return values[Math.floor((offsetY * canvas.height) / canvas.clientHeight) * canvas.width + column] ?? 0;
  };
  const caption = canvas.closest("section").querySelector("output");
  const showName = (event) => (caption.value = buttons.get(getValueAt(event))?.textContent.trim() ?? "");
  canvas.addEventListener("pointermove", showName);
  canvas.addEventListener("click", (event) => {
    showName(event);
    toggleClass(getValueAt(event));
  });
  maps.push({ canvas, values });
}

for (const [value, button] of buttons) button.addEventListener("click", () => toggleClass(value));
opacity.addEventListener("input", drawMaps);
document.getElementById("class-search").addEventListener("input", ({ target }) => {
  const query = target.value.toLowerCase();
  for (const button of buttons.values()) {
    button.closest("tr").hidden = !button.textContent.toLowerCase().includes(query);
  }
});
Promise.all([...document.querySelectorAll("canvas")].map(loadMap)).then(drawMaps);
