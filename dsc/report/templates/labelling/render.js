// Rendering of the screen of cards, the classes and the accuracy.
const CARD_IMAGE_SIZE = 320;
const VIEWER_IMAGE_SIZE = 1600;
const CURVE_BOX = { left: 32, width: 200, bottom: 92, height: 84 }; // in the SVG's coordinates

function buildCardPicture({ row, path }) {
  const original = `images/${row}`;
  const [thumbnail, preview] = [CARD_IMAGE_SIZE, VIEWER_IMAGE_SIZE].map((size) => `${original}?size=${size}`);
  return buildPicture({ thumbnail, preview, original, path }, data.directory);
}

function buildCard(card) {
  card.node = cloneTemplate("card");
  card.node.querySelector(".pictures").append(buildCardPicture(card));
  Object.assign(card.node.querySelector("figure button"), { ariaLabel: "Select", tabIndex: -1 });
  return card.node;
}

function buildGroup(cards) {
  const node = cloneTemplate("group");
  node.querySelector(".members").append(...cards.map(buildCard));
  node.querySelector(".name").onclick = () => toggleSelection(cards);
  node.querySelector(".confirm").onclick = () => confirmSuggestions(cards.filter(isConfirmable));
  return node;
}

const groupCards = () => [...Map.groupBy(currentScreen.cards, (card) => card.group).values()];

function renderScreen() {
  getElement("cards").replaceChildren(...groupCards().map(buildGroup));
  renderState();
}

function describeScreen() {
  const { query, cards } = currentScreen;
  if (query.similarTo !== undefined) return "Most similar images";
  if (query.moreOf !== undefined) return `Most likely to be ${query.moreOf}`;
  if (query.decidedAs !== undefined) return query.decidedAs === SKIPPED ? "Latest skipped" : `Latest labelled ${query.decidedAs}`;
  if (cards.length) return cards.some((card) => card.suggestion !== null) ? "Check the suggestions" : "Label these images";
  return serverStatus.isCoding ? "Preparing images…" : "Every image is decided";
}

function describeNextStep() {
  if (!countCards()) return "";
  if (!classes.size) return "Select the images of one kind, then choose New class.";
  if (!currentScreen.cards.some(isConfirmable)) return "Select images, then choose their class. Skip any that you cannot label.";
  return "Select the images that are under the wrong name, and choose their class. Then confirm the rest.";
}

function renderDecision(node, card) {
  const states = { [SKIPPED]: "skipped", [UNDECIDED]: "open" };
  const state = pendingCards.has(card) ? "pending" : card.decision ? "labelled" : states[card.decision];
  const suggestionText = viewer.contains(node) && card.suggestion !== null ? `Suggested: ${card.suggestion}` : "";
  const captions = { pending: "Saving…", skipped: "Skipped", labelled: `✓ ${card.decision}`, open: suggestionText };
  node.dataset.state = state;
  node.querySelector("output").textContent = captions[state];
}

function renderCards() {
  for (const card of currentScreen.cards) {
    renderDecision(card.node, card);
    card.node.classList.toggle("current", card === getCurrentCard());
    card.node.querySelector("figure button").ariaPressed = selectedCards.has(card);
  }
  groupCards().forEach((cards, index) => {
    const [heading, count] = [getElement("cards").children[index].firstElementChild, cards.filter(isConfirmable).length];
    heading.hidden = cards[0].group === null;
    heading.querySelector("bdi").textContent = `${cards[0].suggestion ?? ""}?`;
    Object.assign(heading.querySelector(".confirm"), { textContent: `Confirm ${count}`, disabled: !count });
  });
  if (viewer.open) renderDecision(viewer.querySelector(".card"), getCurrentCard());
}

function buildClassButtons() {
  return [...classes].map(([name, { key }]) => {
    const button = createElement("button", { value: name });
    button.append(createElement("bdi", { textContent: name }), key ? createElement("kbd", { textContent: key }) : "");
    return button;
  });
}

function buildCountRow([name, { count }], maxCount) {
  const node = cloneTemplate("count");
  node.dataset.name = node.querySelector("bdi").textContent = name;
  node.querySelector("b").textContent = formatNumber(count);
  node.querySelector("[data-action=more]").disabled = !count;
  Object.assign(node.querySelector("progress"), { max: maxCount, value: count });
  return node;
}

// Replace the children of a container only if they change, so that a poll interrupts no click.
function updateChildren(container, nodes) {
  const isEqual = nodes.length === container.children.length && nodes.every((node, n) => node.isEqualNode(container.children[n]));
  if (!isEqual) container.replaceChildren(...nodes);
}

function renderState() {
  const { readyCount, imageCount, isCoding, skippedCount, warning } = serverStatus;
  const counts = [...classes.values()].map(({ count }) => count);
  const [labelCount, maxCount] = [counts.reduce((sum, count) => sum + count, 0), Math.max(1, ...counts)];
  const confirmableCount = currentScreen.cards.filter(isConfirmable).length;
  const progressText = isCoding ? `, ${formatNumber(readyCount)} coded so far` : "";
  getElement("pool").textContent = `${formatCount(imageCount, "image")}${progressText}${warning && `. ${warning}`}`;
  getElement("title").textContent = describeScreen();
  getElement("help").textContent = describeNextStep();
  getElement("target").textContent = selectedCards.size ? `${selectedCards.size} selected` : "";
  getElement("skip").disabled = getElement("similar").disabled = !countCards();
  getElement("undo").disabled = !undoStack.length;
  getElement("postpone").hidden = !confirmableCount;
  getElement("next").firstChild.textContent = confirmableCount ? `Confirm ${confirmableCount} and continue` : "Next images";
  getElement("tally").textContent = formatCount(labelCount, "label");
  Object.assign(getElement("skipped"), { textContent: `${formatNumber(skippedCount)} skipped`, hidden: !skippedCount });
  updateChildren(getElement("choices"), buildClassButtons());
  updateChildren(getElement("counts"), [...classes].map((entry) => buildCountRow(entry, maxCount)));
  renderCards();
}

function fillViewer() {
  const [card, node] = [getCurrentCard(), cloneTemplate("large-card")];
  node.querySelector(".pictures").append(buildCardPicture(card));
  node.querySelector(".choices").append(...buildClassButtons());
  showInViewer(node, card.path, countCards());
  renderDecision(node, card);
}

// `curve` has a [label count, accuracy] pair for each estimate, in increasing order of the count.
function renderAccuracy({ curve }) {
  const [labelCount, accuracy] = curve.at(-1) ?? [];
  getElement("accuracy").textContent = curve.length ? `about ${Math.round(100 * accuracy)}%` : "";
  getElement("accuracy-note").textContent = curve.length
    ? "Estimated for all these images, in the classes found so far."
    : "It appears after a few screens.";
  getElement("curve").toggleAttribute("hidden", curve.length < 2);
  if (curve.length < 2) return;
  const { left, width, bottom, height } = CURVE_BOX;
  const points = curve.map(([x, y]) => [left + (width * x) / labelCount, bottom - height * y]);
  getElement("curve").querySelector("polyline").setAttribute("points", points.join(" "));
  ["cx", "cy"].forEach((name, axis) => getElement("curve").querySelector("circle").setAttribute(name, points.at(-1)[axis]));
  getElement("curve-end").textContent = formatCount(labelCount, "label");
}
