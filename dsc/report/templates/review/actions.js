// User actions. Each one re-renders the state that it changes.

function renderState() {
  getCardNodes().forEach((node, n) => renderDecision(node, filteredCards[pageStart + n]));
  if (viewer.open) renderDecision(viewer.querySelector(".card"), getCurrentCard());
  const [decidedCount, cardCount] = [data.cards.filter((card) => decisions.has(card.line)).length, data.cards.length];
  const unlistedCount = decisions.size - decidedCount;
  const suffix = unlistedCount ? `, and ${formatNumber(unlistedCount)} no longer suspect` : "";
  getElement("tally").textContent = `${formatNumber(decidedCount)} of ${formatNumber(cardCount)} decided${suffix}`;
  getElement("saved").textContent = describeSaveStatus();
  getElement("saved").classList.toggle("wrong", decisions.size > 0 && !getCurrentExport());
  const importableCount = getImportableDecisions().length;
  getElement("foreign").hidden = !importableCount;
  getElement("import").textContent = `Import ${formatCount(importableCount, "decision")}`;
  getElement("undo").disabled = !undoStack.length;
  Object.assign(getElement("progress"), { max: cardCount, value: decidedCount });
}

function goToCard(index) {
  if (!filteredCards.length) return;
  setCurrentIndex(index);
  scrollToCurrent();
  savePosition();
  if (viewer.open) fillViewer();
}

function fillViewer() {
  const card = getCurrentCard();
  showInViewer(buildCard(card), data.images[card.line].path, countCards());
}

function openPicker() {
  const listChoices = (query) => findMatchingNames([...cellOfClass.keys()], query).map((name) => [name, name]);
  showPicker("Find a class", listChoices, setLabelAndAdvance);
}

function setLabel(label) {
  applyDecisions([[getCurrentCard().line, label]]);
  savePosition();
  renderState();
}

function setLabelAndAdvance(label) {
  setLabel(label);
  goToCard(currentIndex + 1);
}

// Handle a button of the current card. In the list, it does not scroll, and a second press toggles it off.
function runCardAction(action) {
  if (action === "pick") return openPicker();
  if (action === "view") return viewer.open || openViewer();
  const label = getActionLabels(getCurrentCard())[action];
  if (decisions.get(getCurrentCard().line) === label) setLabel(undefined);
  else if (viewer.open) setLabelAndAdvance(label);
  else setLabel(label);
}

function undo() {
  const step = revertLastStep();
  renderState();
  getElement("loaded").textContent = describeMissingPaths();
  const isUndone = (card) => step.length === 1 && card.line === step[0].line;
  if (!data.cards.some(isUndone)) return;
  if (!filteredCards.some(isUndone)) { // clear the filters so that the undone card is visible
    getElement("filters").reset();
    applyFilters();
  }
  goToCard(filteredCards.findIndex(isUndone));
}

function save() {
  if (redactedLines.size) {
    if (viewer.open) closeDialog(viewer);
    getElement("loaded").scrollIntoView({ block: "center" });
    getElement("file").click();
    return;
  }
  saveCsv();
  renderState();
}

async function loadFile(file) {
  const text = await file.text();
  const wasRedacted = redactedLines.size > 0;
  await restorePaths(text);
  const pathStatus = wasRedacted ? describeMissingPaths() || "The URLs are complete: you can save now." : "";
  getElement("loaded").textContent = `${loadCsv(file.name, text)} ${pathStatus}`.trim();
  renderState();
}

function importDecisions() {
  applyDecisions(getImportableDecisions());
  renderState();
}

function onFilterChange() {
  applyFilters();
  savePosition();
}
