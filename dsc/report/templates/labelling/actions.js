// User actions. Those that need the server are queued, so that they apply in order.
let screenShownTime = 0;
let isLoadingScreen = false;

const focusCurrent = () => getCurrentNode()?.focus({ preventScroll: true });

// Whether the middle of `node` is in the viewport, and not under the toolbar.
function isInViewport(node) {
  const [box, toolbarBox] = [node, getElement("toolbar")].map((element) => element.getBoundingClientRect());
  const middle = (box.top + box.bottom) / 2;
  return middle > 0 && middle < innerHeight && (middle < toolbarBox.top || middle > toolbarBox.bottom);
}

function selectVisibleCard() {
  const index = currentScreen.cards.findIndex(({ node }) => isInViewport(node));
  if (index >= 0) currentIndex = index;
}

function goToCard(index) {
  if (!countCards()) return;
  currentIndex = Math.max(Math.min(index, countCards() - 1), 0);
  if (!isInViewport(getCurrentNode())) getCurrentNode().scrollIntoView({ block: "center" });
  if (viewer.open) fillViewer();
  else focusCurrent();
  renderState();
}

// Go to the nearest card in a row below (`direction` 1) or above (-1).
function goToAdjacentRow(direction) {
  const origin = getCurrentNode().getBoundingClientRect();
  const distances = currentScreen.cards.map(({ node }) => {
    const { x, y } = node.getBoundingClientRect();
    return direction * (y - origin.y) > origin.height / 2 ? Math.hypot(x - origin.x, y - origin.y) : Infinity;
  });
  if (Math.min(...distances) < Infinity) goToCard(distances.indexOf(Math.min(...distances)));
}

function toggleSelection(cards) {
  const isSelected = cards.every((card) => selectedCards.has(card));
  for (const card of cards) selectedCards[isSelected ? "delete" : "add"](card);
  renderState();
}

function showScreen(screen) {
  if (viewer.open) closeDialog(viewer);
  [currentScreen, currentIndex, screenShownTime] = [screen, 0, performance.now()];
  selectedCards.clear();
  renderScreen();
  scrollTo(0, 0);
  focusCurrent();
}

// Requests may overlap, so only the latest one is rendered.
async function refreshAccuracy() {
  const request = (refreshAccuracy.latestRequest = postJson("accuracy", {}).catch(() => null));
  const result = await request;
  if (result && request === refreshAccuracy.latestRequest) renderAccuracy(result);
}

// Load the next images, or those of `query`: see `select_screen` in dsc/labelling/session.py.
async function loadScreen(query = {}) {
  if (isLoadingScreen) return;
  isLoadingScreen = true;
  await enqueueTask(async () => {
    const isDefault = !Object.keys(query).length;
    if (isDefault) currentScreen.cards.filter(isUndecided).forEach(({ row }) => postponedRows.add(row));
    await refreshStatus(); // first, so that an empty screen is final only if coding had finished
    const { cards } = await postJson("screen", { ...query, postponedRows: isDefault ? [...postponedRows] : [] });
    if (!cards.length && !countCards() && isDefault) currentScreen = { query, cards };
    else showScreen({ query, cards: cards.map((card) => ({ ...card, group: card.suggestion })) });
    refreshAccuracy();
  });
  isLoadingScreen = false;
}

// Save `getLabel(card)` for each of `cards`, as one undo step.
function decideCards(cards, getLabel) {
  if (isLoadingScreen || !cards.length) return;
  const labels = cards.map(getLabel);
  for (const card of cards) pendingCards.add(card);
  getElement("error").textContent = "";
  renderState();
  enqueueTask(async () => {
    const changes = cards
      .map(({ path, decision }, n) => ({ path, before: decision, after: labels[n] }))
      .filter(({ before, after }) => before !== after);
    if (changes.length) {
      await saveChanges(changes);
      undoStack.push({ changes, screen: currentScreen });
      await refreshStatus(true);
    }
    for (const card of cards) pendingCards.delete(card);
  });
}

const confirmSuggestions = (cards) => decideCards(cards, (card) => card.suggestion);

// Call `decide` with the selected cards, or else with the current one if it is visible, and advance.
function applyToTargets(decide) {
  if (selectedCards.size && !viewer.open) {
    const cards = [...selectedCards];
    selectedCards.clear();
    decide(cards);
    renderState();
    focusCurrent();
  } else {
    requireVisibleCard((card) => {
      decide([card]);
      goToCard(currentIndex + 1);
    })();
  }
}

const setLabel = (label) => applyToTargets((cards) => decideCards(cards, () => label));
const acceptSuggestions = () => applyToTargets((cards) => confirmSuggestions(cards.filter((card) => card.suggestion !== null)));
const findSimilar = () => loadScreen({ similarTo: getCurrentCard().row });

function confirmAndContinue() {
  if (performance.now() - screenShownTime < DOUBLE_TAP_MILLISECONDS) return;
  confirmSuggestions(currentScreen.cards.filter(isConfirmable));
  loadScreen();
}

function undo() {
  getElement("error").textContent = "";
  enqueueTask(async () => {
    const step = undoStack.at(-1);
    if (!step) return;
    const changes = step.changes.map(({ path, before, after }) => ({ path, before: after, after: before }));
    await saveChanges(changes).catch((error) => {
      if (error.isConflict) undoStack.pop(); // it can never succeed
      throw error;
    });
    undoStack.pop();
    if (step.screen !== currentScreen) showScreen(step.screen);
    step.revertRename?.();
    await refreshStatus(true);
    const index = currentScreen.cards.findIndex(({ path }) => path === changes[0].path);
    if (index >= 0) goToCard(index);
  });
}

// List the matching classes, and the query as a new name unless it is a class already.
function listClassChoices(query, describeNew, isNewFirst, describeExisting = (name) => name) {
  const name = query.normalize().replace(/\s+/g, " ").trim();
  const existing = findMatchingNames([...classes.keys()], name).map((match) => [match, describeExisting(match)]);
  const created = name && !classes.has(name) ? [[name, describeNew(name)]] : [];
  return isNewFirst ? [...created, ...existing] : [...existing, ...created];
}

// With `isNewClass`, a typed name is created by default, and labels only the selected cards.
function openPicker(isNewClass) {
  const listChoices = (query) => listClassChoices(query, (name) => `Create “${name}”`, isNewClass);
  showPicker(isNewClass ? "Name the new class" : "Find or create a class", listChoices, (name) => {
    addClass(name);
    if (selectedCards.size || !isNewClass) setLabel(name);
    renderState();
  });
}

function openRenameDialog(oldName) {
  const listChoices = (query) =>
    listClassChoices(query, (name) => `Rename to “${name}”`, true, (name) => `Merge into “${name}”`).filter(([name]) => name !== oldName);
  showPicker(`A new name for ${oldName}`, listChoices, (newName) =>
    enqueueTask(async () => {
      const isMerge = classes.has(newName);
      const { changes } = await postJson("rename", { oldName, newName });
      const revertRename = () => isMerge || renameClassLocally(newName, oldName);
      if (changes.length) undoStack.push({ changes, screen: currentScreen, revertRename });
      renameClassLocally(oldName, newName);
      await refreshStatus(true);
    }));
}
