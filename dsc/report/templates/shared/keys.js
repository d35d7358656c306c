// Keyboard shortcuts. The page defines `KEY_HANDLERS`, `countCards`, `getCurrentCard`,
// `getCurrentNode`, `isInViewport` and `selectVisibleCard`.

// Run `handler` only if the current card is visible. Otherwise scroll a card into view.
const requireVisibleCard = (handler) => () => {
  if (!countCards()) return;
  if (viewer.open || isInViewport(getCurrentNode())) return handler(getCurrentCard());
  selectVisibleCard();
  goToCard(currentIndex);
};

const NAVIGATION_KEY_HANDLERS = {
  enter: requireVisibleCard(() => (viewer.open ? closeDialog(viewer) : openViewer())),
  z: requireVisibleCard(zoomCurrent),
  j: requireVisibleCard(() => goToCard(currentIndex + 1)),
  k: requireVisibleCard(() => goToCard(currentIndex - 1)),
};
// In the class picker, letter keys go to the search field.
const PICKER_KEY_HANDLERS = {
  arrowdown: () => moveHighlight(1),
  arrowup: () => moveHighlight(-1),
  enter: () => getHighlightedButton()?.click(),
};
const REPEATABLE_KEY_PATTERN = /^(j|k|arrow.*)$/;

addEventListener("keydown", (event) => {
  previousClick = null; // a key press ends a double tap
  if (event.target.matches("select")) return; // letters select an option by its name
  const key = event.key.toLowerCase();
  const handler = picker.open ? PICKER_KEY_HANDLERS[key] : (KEY_HANDLERS[key] ?? NAVIGATION_KEY_HANDLERS[key]);
  if (!handler || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (["enter", " "].includes(key) && !event.repeat && event.target.matches("button, a, summary")) return;
  event.preventDefault();
  if (!event.repeat || REPEATABLE_KEY_PATTERN.test(key)) handler();
});
