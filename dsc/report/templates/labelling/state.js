// The page's state, and its requests to the server (see dsc/labelling/server.py).
// A card is { row, path, suggestion, decision }. `decision` changes only when the server reports it.
const data = JSON.parse(getElement("data").textContent);
const [SKIPPED, UNDECIDED] = ["", null];
const CLASS_KEYS = [..."1234567890"];

let currentScreen = { query: {}, cards: [] };
let currentIndex = 0;
let serverStatus = { classes: [], skippedCount: 0, readyCount: 0, imageCount: 0, isCoding: true, warning: "" };
const classes = new Map(); // name to { key, count }; a class keeps its key while the tab is open
const selectedCards = new Set();
const pendingCards = new Set(); // decided by the user, but not yet saved
const postponedRows = new Set(); // shown in this tab and left undecided
const undoStack = []; // each step is { changes, screen }; a change is { path, before, after }

const countCards = () => currentScreen.cards.length;
const getCurrentCard = () => currentScreen.cards[currentIndex];
const getCurrentNode = () => getCurrentCard()?.node;
const isUndecided = (card) => card.decision === UNDECIDED && !pendingCards.has(card);
const isConfirmable = (card) => isUndecided(card) && card.suggestion !== null;

function addClass(name) {
  if (classes.has(name)) return;
  const usedKeys = new Set([...classes.values()].map(({ key }) => key));
  classes.set(name, { key: CLASS_KEYS.find((key) => !usedKeys.has(key)), count: 0 });
}

// Rename a class and its suggestions. It keeps its key and position, unless it merges into another.
function renameClassLocally(oldName, newName) {
  const isMerge = classes.has(newName);
  const entries = [...classes].filter(([name]) => !isMerge || name !== oldName);
  classes.clear();
  for (const [name, entry] of entries) classes.set(name === oldName ? newName : name, entry);
  for (const card of currentScreen.cards) if (card.suggestion === oldName) card.suggestion = newName;
}

// A class that loses its last image stays listed only if `isOwnChange`. Otherwise another tab has
// renamed or emptied it.
function applyStatus(status, isOwnChange) {
  const counts = new Map(status.classes);
  for (const [name, entry] of classes) {
    if (entry.count && !counts.has(name) && !isOwnChange) classes.delete(name);
    entry.count = 0;
  }
  for (const [name, count] of counts) {
    addClass(name);
    classes.get(name).count = count;
  }
  const decisions = new Map(status.decisions);
  for (const card of currentScreen.cards) {
    if (decisions.has(card.path)) card.decision = decisions.get(card.path);
    if (!classes.has(card.suggestion)) card.suggestion = null;
  }
  serverStatus = status;
}

async function postJson(endpoint, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(endpoint, options).catch(() => null);
  if (!response || response.status === 403) {
    throw new Error("The server has stopped, so nothing more is saved. Run dsc label again, and open its new address.");
  }
  if (!response.ok) throw Object.assign(new Error(await response.text()), { isConflict: response.status === 409 });
  return response.json();
}

async function refreshStatus(isOwnChange = false) {
  applyStatus(await postJson("status", { paths: currentScreen.cards.map(({ path }) => path) }), isOwnChange);
}

// The server refuses `changes` unless each `before` is still true and the used classes still exist.
async function saveChanges(changes) {
  const existingClasses = [...new Set(changes.map(({ after }) => after))].filter((name) => classes.get(name)?.count);
  await postJson("changes", { changes, existingClasses });
}

let taskQueue = Promise.resolve();
let failureCount = 0;

// Run `task` after the earlier ones. A failure cancels the queued tasks, which assumed its success.
function enqueueTask(task) {
  const expectedFailureCount = failureCount;
  taskQueue = taskQueue.then(async () => {
    if (failureCount !== expectedFailureCount) return;
    try {
      await task();
    } catch (error) {
      failureCount += 1;
      pendingCards.clear();
      getElement("error").textContent = error.message;
      if (viewer.open) closeDialog(viewer); // it would cover the message
      await refreshStatus().catch(() => {});
    }
    renderState();
  });
  return taskQueue;
}
