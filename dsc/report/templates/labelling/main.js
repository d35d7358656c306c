// Keys, event listeners and initialization.
const POLL_MILLISECONDS = 2000;
const FIRST_SCREEN_POLL_MILLISECONDS = 300;

function setLabelByKey(key) {
  const [name] = [...classes].find(([, entry]) => entry.key === key) ?? [];
  if (name !== undefined) setLabel(name);
}

// Suggestions are confirmed only once the user has scrolled to the last of them.
function continueByKey() {
  if (viewer.open) return;
  const lastCard = currentScreen.cards.findLast(isConfirmable);
  if (!lastCard || isInViewport(lastCard.node) || isInViewport(getElement("pager"))) confirmAndContinue();
  else getElement("pager").scrollIntoView({ block: "center" });
}

const KEY_HANDLERS = {
  ...Object.fromEntries(CLASS_KEYS.map((key) => [key, () => setLabelByKey(key)])),
  a: acceptSuggestions,
  x: () => setLabel(SKIPPED),
  delete: () => setLabel(UNDECIDED),
  backspace: () => setLabel(UNDECIDED),
  c: () => openPicker(false),
  m: requireVisibleCard(findSimilar),
  n: continueByKey,
  u: undo,
  " ": requireVisibleCard((card) => toggleSelection([card])),
  arrowright: NAVIGATION_KEY_HANDLERS.j,
  arrowleft: NAVIGATION_KEY_HANDLERS.k,
  arrowdown: requireVisibleCard(() => viewer.open || goToAdjacentRow(1)),
  arrowup: requireVisibleCard(() => viewer.open || goToAdjacentRow(-1)),
};

addClickHandlers({
  create: () => openPicker(true),
  skip: KEY_HANDLERS.x,
  similar: KEY_HANDLERS.m,
  undo,
  next: confirmAndContinue,
  postpone: loadScreen,
  skipped: () => loadScreen({ decidedAs: SKIPPED }),
});

// A click toggles a card's selection. With Shift, it selects the range from the current card.
getElement("cards").addEventListener("click", ({ target, shiftKey, detail }) => {
  const index = currentScreen.cards.findIndex(({ node }) => node.contains(target));
  if (index < 0 || detail > 1) return;
  const [start, end] = shiftKey ? [Math.min(index, currentIndex), Math.max(index, currentIndex)] : [index, index];
  currentIndex = index;
  focusCurrent();
  if (target.closest(".enlarge")) openViewer();
  else toggleSelection(currentScreen.cards.slice(start, end + 1));
  renderState();
});

const VIEWER_ACTIONS = { pick: KEY_HANDLERS.c, skip: KEY_HANDLERS.x, similar: findSimilar };
for (const id of ["choices", "large"]) {
  getElement(id).addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button?.value) setLabel(button.value);
    else VIEWER_ACTIONS[button?.dataset.action]?.();
  });
}

const CLASS_ACTIONS = {
  show: (name) => loadScreen({ decidedAs: name }),
  more: (name) => loadScreen({ moreOf: name }),
  rename: openRenameDialog,
};
getElement("counts").addEventListener("click", ({ target }) => {
  CLASS_ACTIONS[target.closest("button")?.dataset.action]?.(target.closest(".count").dataset.name);
});

addEventListener("beforeunload", (event) => pendingCards.size && event.preventDefault());

// Show the coding progress, and the decisions of other tabs. An empty screen waits for images.
async function pollServer() {
  if (!countCards() && serverStatus.isCoding && !Object.keys(currentScreen.query).length) await loadScreen();
  else if (!document.hidden) await enqueueTask(refreshStatus);
  setTimeout(pollServer, countCards() || !serverStatus.isCoding ? POLL_MILLISECONDS : FIRST_SCREEN_POLL_MILLISECONDS);
}
document.addEventListener("visibilitychange", () => document.hidden || enqueueTask(refreshStatus));

renderAccuracy({ curve: [] });
renderState();
pollServer();
