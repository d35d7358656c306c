// The filtered, paginated list of cards, and the current card.
const PAGE_SIZE = 40;
const POSITION_KEY = "place";
const filters = getElement("filters").elements;
let filteredCards = [];
let currentIndex = 0; // index into `filteredCards`
let pageStart = 0; // index of the page's first card

const countCards = () => filteredCards.length;
const getCardNodes = () => [...getElement("cards").children];
const getCurrentCard = () => filteredCards[currentIndex];
const getCurrentNode = () => getCardNodes()[currentIndex - pageStart];
const getCardClasses = (card) => [card.given, card.alternative].filter((name) => name !== null);

// Add an option, with its card count, for each name that occurs on a card. `order` sorts them.
function addFilterOptions(select, getNames, order = []) {
  const counts = new Map(order.map((name) => [name, 0]));
  for (const name of data.cards.flatMap(getNames)) counts.set(name, (counts.get(name) ?? 0) + 1);
  for (const [name, count] of counts) {
    if (count) select.add(new Option(`${name} (${formatNumber(count)})`, name));
  }
}

// A card stays listed when it is decided, so that nothing moves under the pointer.
function applyFilters() {
  const [finding, label, state] = [filters.finding.value, filters.label.value, filters.state.value];
  filteredCards = data.cards.filter((card) =>
    (!finding || card.findings.includes(finding)) &&
    (!label || getCardClasses(card).includes(label)) &&
    (!state || decisions.has(card.line) === (state === "decided")));
  renderPageAt(0);
  setCurrentIndex(0);
}

function renderPageAt(index) {
  pageStart = index - (index % PAGE_SIZE);
  const cards = filteredCards.slice(pageStart, pageStart + PAGE_SIZE);
  const pageEnd = pageStart + cards.length;
  getElement("cards").replaceChildren(...cards.map(buildCard));
  getElement("range").textContent = cards.length
    ? `${formatNumber(pageStart + 1)} to ${formatNumber(pageEnd)} of ${formatNumber(filteredCards.length)}`
    : "No image passes these filters.";
  getElement("end").hidden = !cards.length || pageEnd < filteredCards.length;
  getElement("earlier").disabled = pageStart === 0;
  getElement("later").disabled = pageEnd === filteredCards.length;
}

function setCurrentIndex(index) {
  currentIndex = Math.max(Math.min(index, filteredCards.length - 1), 0);
  if (currentIndex < pageStart || currentIndex >= pageStart + PAGE_SIZE) renderPageAt(currentIndex);
  for (const node of getElement("cards").querySelectorAll(".current")) node.classList.remove("current");
  getCurrentNode()?.classList.add("current");
}

// Move focus off the buttons, so that Enter or Space cannot activate one that has scrolled away.
const focusCurrent = () => getCurrentNode()?.focus({ preventScroll: true });

function scrollToCurrent() {
  const node = getCurrentNode();
  const fits = node.offsetHeight < innerHeight - getElement("toolbar").offsetHeight;
  node.scrollIntoView({ block: fits ? "center" : "start" });
  focusCurrent();
}

// Whether at least half of a card's image is in the viewport.
function isInViewport(node) {
  const { top, bottom } = node.querySelector("figure button").getBoundingClientRect();
  const middle = (top + bottom) / 2;
  return middle > getElement("toolbar").getBoundingClientRect().bottom && middle < innerHeight;
}

function selectVisibleCard() {
  if (!getCurrentNode() || isInViewport(getCurrentNode())) return;
  const visibleIndex = getCardNodes().findIndex(isInViewport);
  if (visibleIndex >= 0) setCurrentIndex(pageStart + visibleIndex);
  if (getElement("cards").contains(document.activeElement)) focusCurrent();
}

function savePosition() {
  const filterValues = Object.fromEntries(new FormData(getElement("filters")));
  const key = getCurrentCard() && data.keys[getCurrentCard().line][0];
  writeStorage(POSITION_KEY, { chosen: filterValues, key, roundId: data.roundId });
}

// Go to the stored position, or else to the first undecided card. A new round has no filter.
function restorePosition() {
  const { chosen: filterValues = {}, key, roundId } = readStorage(POSITION_KEY) ?? {};
  for (const [name, value] of Object.entries(roundId === data.roundId ? filterValues : {})) {
    if ([...filters[name].options].some((option) => option.value === value)) filters[name].value = value;
  }
  applyFilters();
  const index = filteredCards.findIndex((card) => data.keys[card.line][0] === key);
  setCurrentIndex(index >= 0 ? index : filteredCards.findIndex((card) => !decisions.has(card.line)));
  if (currentIndex > 0) scrollToCurrent();
}
