// The viewer dialog, which enlarges the current card, and the class picker dialog.
// The page defines `currentIndex`, `goToCard`, `focusCurrent` and `fillViewer`.
const viewer = getElement("viewer");
const picker = getElement("picker");

// Show `node`, the current one of `cardCount` cards.
function showInViewer(node, path, cardCount) {
  const isLast = currentIndex === cardCount - 1;
  getElement("large").replaceChildren(node);
  getElement("place").textContent = `${formatNumber(currentIndex + 1)} of ${formatNumber(cardCount)}${isLast ? ", the last" : ""}`;
  getElement("path").textContent = path;
  getElement("copy").textContent = "Copy path";
  for (const image of node.querySelectorAll("figure img")) upgradeImage(image, image.closest("figure").dataset.preview);
}

function openViewer() {
  fillViewer();
  viewer.showModal();
}

function zoomCurrent() {
  if (!viewer.open) openViewer();
  const figure = viewer.querySelector("figure");
  figure.querySelector("img")?.decode().then(() => toggleZoom(figure), () => {});
}

// The browser restores focus to the card that opened the dialog, which may no longer be current.
function closeDialog(dialog) {
  dialog.close();
  if (!viewer.open) focusCurrent();
}

const countOpenDialogs = () => viewer.open + picker.open;
const DOUBLE_TAP_MILLISECONDS = 500;
const DOUBLE_TAP_PIXELS = 30;
let previousClick = null;

// Drop the second click of a double tap if it would act on something that the user has not seen:
// the first opened or closed a dialog, or was inside an element with `data-single-tap`.
// Some touch browsers report `detail` 1 for both.
function suppressDoubleTap(event) {
  const { detail, timeStamp, clientX, clientY, target } = event;
  if (!detail) return; // from the keyboard or a script
  if (previousClick && (previousClick.isSingleTap || previousClick.dialogCount !== countOpenDialogs())) {
    const distance = Math.hypot(clientX - previousClick.clientX, clientY - previousClick.clientY);
    const isRecent = timeStamp - previousClick.timeStamp < DOUBLE_TAP_MILLISECONDS;
    if (detail > 1 || (isRecent && distance < DOUBLE_TAP_PIXELS)) {
      event.stopPropagation();
      if (picker.open) getElement("search").focus();
      else if (viewer.open) viewer.querySelector(".close").focus();
      else focusCurrent();
      return;
    }
  }
  const isSingleTap = Boolean(target.closest("[data-single-tap]"));
  previousClick = { timeStamp, clientX, clientY, isSingleTap, dialogCount: countOpenDialogs() };
}

// Unlike navigator.clipboard, this needs no permission, and works on a page served over HTTP.
function copyPath() {
  getSelection().selectAllChildren(getElement("path"));
  getElement("copy").textContent = document.execCommand("copy") ? "Copied" : "Selected";
}

// Return the `names` that contain `query`, shortest first, so that an exact match wins.
function findMatchingNames(names, query) {
  const matches = sortNames(names.filter((name) => name.toLowerCase().includes(query.toLowerCase())));
  return query ? matches.sort((a, b) => a.length - b.length) : matches;
}

// `listChoices(query)` returns [value, caption] pairs, and `onPick` receives the chosen value.
function showPicker(placeholder, listChoices, onPick) {
  const [search, list] = [getElement("search"), getElement("classes")];
  Object.assign(search, { value: "", placeholder, ariaLabel: placeholder });
  search.oninput = () => {
    const buildButton = ([value, textContent]) => createElement("button", { value, textContent });
    list.replaceChildren(...listChoices(search.value).map(buildButton));
    if (search.value) moveHighlight(1);
  };
  list.onclick = ({ target }) => {
    if (!target.matches("button")) return;
    closeDialog(picker);
    onPick(target.value);
  };
  search.oninput();
  picker.showModal();
}

const getHighlightedButton = () => picker.querySelector(".highlighted");

function moveHighlight(offset) {
  const buttons = [...getElement("classes").children];
  const next = buttons[buttons.indexOf(getHighlightedButton()) + offset];
  if (!next) return;
  getHighlightedButton()?.classList.remove("highlighted");
  next.classList.add("highlighted");
  next.scrollIntoView({ block: "nearest" });
}

addClickHandlers({
  back: () => goToCard(currentIndex - 1),
  on: () => goToCard(currentIndex + 1),
  zoom: zoomCurrent,
  copy: copyPath,
});
getElement("large").addEventListener("click", (event) => {
  if (event.target.matches("figure img") && event.detail < 2) toggleZoom(event.target.closest("figure"), event);
});
for (const dialog of [viewer, picker]) {
  dialog.querySelector(".close").addEventListener("click", () => closeDialog(dialog));
  dialog.addEventListener("cancel", (event) => {
    event.preventDefault();
    closeDialog(dialog);
  });
}
addEventListener("click", suppressDoubleTap, { capture: true });
