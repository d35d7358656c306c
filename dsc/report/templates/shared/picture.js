// A card's picture, and its zoom in the viewer.
const MIN_ZOOM_FACTOR = 2; // relative to the fitted image

// `preview` and `original` are optional URLs, which the viewer loads when it opens and when it zooms.
function buildPicture({ thumbnail, path, preview, original }, directory) {
  const node = cloneTemplate("picture");
  const image = node.querySelector("img");
  if (thumbnail) image.src = thumbnail;
  else image.replaceWith(createElement("span", { className: "note", textContent: image.alt }));
  image.alt = node.querySelector(".path").textContent = path.slice(directory.length);
  node.title = path;
  Object.assign(node.dataset, { preview: preview ?? "", original: original ?? "" });
  return node;
}

// Show `url` in `image`, if it loads and has more pixels.
async function upgradeImage(image, url) {
  if (!url) return;
  const loaded = createElement("img", { src: url });
  await loaded.decode().catch(() => {});
  if (loaded.naturalWidth <= image.naturalWidth) return;
  image.src = url;
  await image.decode().catch(() => {});
}

// Scale by an integer, so that each original pixel is a square of screen pixels, and centre the
// point at the fractions `x` and `y` of the image's width and height.
function scaleToOriginalPixels(image, x, y) {
  const frame = image.parentElement;
  const fitScale = Math.min(frame.offsetWidth / image.naturalWidth, frame.offsetHeight / image.naturalHeight);
  const scale = Math.ceil(MIN_ZOOM_FACTOR * fitScale);
  const [width, height] = [scale * image.naturalWidth, scale * image.naturalHeight];
  Object.assign(image.style, { width: `${width}px`, height: `${height}px` });
  frame.scrollTo(x * width - frame.clientWidth / 2, y * height - frame.clientHeight / 2);
}

// Toggle between the fitted image and its original pixels. `event` is the click to centre on, if any.
async function toggleZoom(figure, event) {
  const image = figure.querySelector("img");
  if (!image?.naturalWidth) return;
  const box = image.getBoundingClientRect();
  const fitScale = Math.min(box.width / image.naturalWidth, box.height / image.naturalHeight);
  const x = 0.5 + (event ? (event.clientX - box.x - box.width / 2) / (fitScale * image.naturalWidth) : 0);
  const y = 0.5 + (event ? (event.clientY - box.y - box.height / 2) / (fitScale * image.naturalHeight) : 0);
  const isZoomed = () => figure.classList.contains("zoomed");
  figure.classList.toggle("zoomed");
  image.parentElement.style.height = isZoomed() ? `${box.height}px` : "";
  Object.assign(image.style, { width: "", height: "" });
  if (isZoomed()) scaleToOriginalPixels(image, x, y);
  if (isZoomed()) await upgradeImage(image, figure.dataset.original);
  if (isZoomed()) scaleToOriginalPixels(image, x, y);
}
