// A card: one suspect image and its duplicates, beside examples of its candidate classes.
const FINDING_NOTES = {
  "fits no class": "It is unlike every class. Consider leaving it out.",
  "copies disagree": "An identical image has another label.",
  copy: "An identical image is listed earlier. Identical images count once, so it may stay.",
  "not judged": "Nothing could tell whether this label is right.",
};

// Map each of a card's actions to the label that it assigns.
const getActionLabels = (card) => ({ keep: card.given, change: card.alternative, omit: OMITTED });

function buildCard(card) {
  const node = cloneTemplate("card");
  const find = (selector) => node.querySelector(selector);
  const buildBadge = (name) => createElement("span", { className: "finding", textContent: name });
  find(".findings").append(...card.findings.map(buildBadge));
  find(".pictures").append(...[card.line, ...card.duplicates].map(buildFigure));
  node.classList.toggle("with-copies", card.duplicates.length > 0);
  if (card.hiddenDuplicateCount) {
    const textContent = `and ${formatNumber(card.hiddenDuplicateCount)} more`;
    find(".pictures").append(createElement("small", { textContent }));
  }

  const changed = card.suggested !== card.given;
  const appendConfidence = (role) => (card.confidenceText ? `${role} · ${card.confidenceText}` : role);
  fillClassPanel(find(".given"), card, card.given, changed ? "Given" : appendConfidence("Given"));
  if (card.alternative === null) {
    const textContent = FINDING_NOTES[card.findings[0]] ?? "No other class is suggested.";
    find(".alternative").replaceChildren(createElement("span", { className: "note", textContent }));
  } else {
    const role = changed ? appendConfidence("Suggested") : "Closest rival";
    fillClassPanel(find(".alternative"), card, card.alternative, role);
  }
  if (!changed) { // accepting keeps the label
    find(".given kbd").textContent = "A";
    find(".alternative kbd")?.replaceChildren("V");
  }
  renderDecision(node, card);
  return node;
}

function buildFigure(line) {
  const { thumbnail, path, original } = data.images[line];
  const node = buildPicture({ thumbnail, path, preview: location.protocol === "file:" ? original : "" }, data.directory);
  node.dataset.line = line;
  return node;
}

function fillClassPanel(panel, card, label, role) {
  panel.querySelector("small").textContent = role;
  panel.querySelector("bdi").textContent = label;
  const examples = examplesOfClass.get(label)
    .filter((line) => line !== card.line && data.images[line].thumbnail)
    .map((line) => data.images[line])
    .map(({ thumbnail, path }) => createElement("img", { src: thumbnail, alt: "An example", title: path }));
  const placeholder = createElement("small", { textContent: "No example to show." });
  panel.querySelector(".examples").append(...(examples.length ? examples : [placeholder]));
}

function renderDecision(node, card) {
  const label = decisions.get(card.line);
  const action = Object.entries(getActionLabels(card)).find(([, actionLabel]) => actionLabel === label)?.[0] ?? "pick";
  const state = label === undefined ? "open" : action;
  const stateCaptions = { open: "Undecided", keep: "Label kept", omit: "Left out" };
  node.dataset.state = state;
  node.querySelector("output").textContent = stateCaptions[state] ?? `Changed to ${label}`;
  for (const button of node.querySelectorAll(":is(.side, .others) button")) {
    button.setAttribute("aria-pressed", button.dataset.action === state);
  }
  // Each duplicate shows its decision, so that the user does not omit all of them.
  for (const duplicate of node.querySelectorAll("figure + figure")) {
    const line = Number(duplicate.dataset.line);
    const duplicateLabel = decisions.get(line) ?? data.images[line].label;
    duplicate.querySelector("b").textContent = duplicateLabel === OMITTED ? "Copy, left out" : `Copy: ${duplicateLabel}`;
  }
}
