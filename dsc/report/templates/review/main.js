// Event listeners and initialization.

addClickHandlers({
  undo,
  save,
  load: () => getElement("file").click(),
  import: importDecisions,
  earlier: () => goToCard(pageStart - PAGE_SIZE),
  later: () => goToCard(pageStart + PAGE_SIZE),
});

function selectClosestCard(target) {
  const index = getCardNodes().indexOf(target.closest(".card"));
  if (index >= 0) setCurrentIndex(pageStart + index);
}

function onCardClick({ target, detail }) {
  if (detail > 1) return; // a double click would toggle the decision off, or decide the next image
  selectClosestCard(target);
  focusCurrent();
  const action = target.matches(".examples img") ? "view" : target.closest("button")?.dataset.action;
  if (action) runCardAction(action);
}
getElement("cards").addEventListener("click", onCardClick);
getElement("large").addEventListener("click", onCardClick);
getElement("cards").addEventListener("focusin", ({ target }) => target.matches("button") && selectClosestCard(target));

// A filter keeps focus while the user types in it. After a choice by pointer, shortcuts work again.
for (const select of document.querySelectorAll("#filters select")) {
  let isTyping = false;
  select.addEventListener("keydown", () => (isTyping = true));
  for (const type of ["pointerdown", "blur"]) select.addEventListener(type, () => (isTyping = false));
  select.addEventListener("change", () => {
    onFilterChange();
    if (isTyping) return;
    select.blur();
    focusCurrent();
  });
}
for (const button of document.querySelectorAll("#findings button")) {
  button.addEventListener("click", () => {
    getElement("filters").reset();
    filters.finding.value = button.value;
    onFilterChange();
    goToCard(0);
  });
}
getElement("file").addEventListener("change", async ({ target }) => {
  await loadFile(target.files[0]);
  target.value = ""; // otherwise choosing the same file again fires no event
});

addEventListener("scroll", () => viewer.open || picker.open || selectVisibleCard());
addEventListener("beforeunload", (event) => {
  if (unpersistedEntries.size && decisions.size && !getCurrentExport()) event.preventDefault();
});
// Another tab changed a decision. Redraws are coalesced, and deferred while this tab is hidden.
let redrawRequestId;
addEventListener("storage", () => {
  cancelAnimationFrame(redrawRequestId);
  redrawRequestId = requestAnimationFrame(() => {
    loadAllDecisions();
    renderState();
  });
});

history.scrollRestoration = "manual";
loadAllDecisions();
addFilterOptions(filters.finding, (card) => card.findings);
addFilterOptions(filters.label, getCardClasses, sortNames([...cellOfClass.keys()]));
getElement("loaded").textContent = describeMissingPaths();
renderState();
restorePosition();
