"use strict";
// The confusion matrix, the search for a class, and the images behind a cell.
const MAX_MATRIX_CLASSES = 300; // classes in the matrix
const GALLERY_PAGE_SIZE = 120; // images that an opened cell shows before "Show more"
const getElement = (id) => document.getElementById(id);
const formatNumber = (count) => count.toLocaleString("en");
const sumCounts = (counts) => counts.reduce((sum, count) => sum + count, 0);
// Compare by code point, as in the model's list of classes, but numbers by value.
const getSortKey = (name) => name.replace(/\d+/g, (digits) => digits.padStart(30, "0"));
const compareNames = (a, b) => (getSortKey(a) > getSortKey(b)) - (getSortKey(a) < getSortKey(b));

// Strings become text nodes, so no name is parsed as HTML.
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Abbreviate each part of `name` that another of `names` shares, and keep the characters where they diverge.
function abbreviateName(name, names) {
  const characters = [...name];
  const divergences = names.map((other) => [...other]).map((other) => characters.findIndex((character, index) => character !== other[index]));
  const starts = [...new Set([0, ...divergences])].filter((index) => index >= 0).sort((a, b) => a - b);
  return starts.map((start, index) => {
    const part = characters.slice(start, starts[index + 1]);
    return (part.length > 5 ? [...part.slice(0, 2), "…", ...part.slice(-2)] : part).join("");
  }).join("");
}

// CSS truncates a long heading at its end, which may be all that distinguishes it.
function abbreviateTruncatedHeadings(spans) {
  const visibleLengths = new Map();
  for (const span of spans) {
    const visibleFraction = Math.min(span.clientWidth / span.scrollWidth, span.clientHeight / span.scrollHeight);
    if (visibleFraction < 1) visibleLengths.set(span, Math.floor(visibleFraction * span.textContent.length) - 3);
  }
  const names = spans.map((span) => span.textContent);
  for (const [span, visibleLength] of visibleLengths) {
    const similarNames = names.filter((name) => name.startsWith(span.textContent.slice(0, visibleLength)));
    if (similarNames.length > 1) span.textContent = abbreviateName(span.textContent, similarNames);
  }
}

function initErrorAnalysis({ names, cells, predictions: predictionRecords, thumbnails }) {
  const counts = names.map(() => new Map()); // by label, then by prediction
  for (const [label, predicted, count] of cells) counts[label].set(predicted, count);
  const sizes = counts.map((row) => sumCounts([...row.values()]));
  const recordsByLabel = names.map(() => []);
  for (const [label, predicted, row, path, probability, splitCount] of predictionRecords) {
    recordsByLabel[label].push({ predicted, thumbnail: thumbnails[row], path, probability, splitCount });
  }
  const getCorrectExamples = (label) => recordsByLabel[label].filter((item) => item.predicted === label);
  const buildClassLabel = (index) => createElement("bdi", {}, names[index]);
  const compareLabels = (a, b) => compareNames(names[a], names[b]);
  const getAccuracy = (label) => (sizes[label] ? (counts[label].get(label) ?? 0) / sizes[label] : 2); // untested classes last
  const classRows = [...document.querySelectorAll("[data-class]")].sort(({ dataset: a }, { dataset: b }) =>
    getAccuracy(Number(a.class)) - getAccuracy(Number(b.class)) || compareLabels(a.class, b.class));
  const rowOfLabel = new Map(classRows.map((row) => [Number(row.dataset.class), row]));
  const labelsByAccuracy = [...rowOfLabel.keys()];
  const dialog = getElement("opened");

  function buildCard(label, { predicted, thumbnail, path, probability, splitCount }) {
    const predictedName = Object.assign(buildClassLabel(predicted), { className: predicted === label ? "right" : "wrong" });
    const details = (probability === null ? "" : probability > 0.99 ? " >99%" : ` ${Math.round(100 * probability)}%`) + (splitCount > 1 ? `, in ${splitCount} splits` : "");
    return createElement("figure", {},
      thumbnail ? createElement("img", { src: thumbnail, alt: "" }) : createElement("div", { className: "absent quiet" }, "No picture in this page"),
      createElement("figcaption", {}, predictedName, details, createElement("small", { className: "path", title: path }, createElement("bdi", {}, path))));
  }

  function buildGallery(label, entries, id = "") {
    const cards = createElement("div", { className: "gallery", id });
    const moreButton = createElement("button", { className: "more" }, "Show more");
    moreButton.onclick = () => {
      const shownCount = cards.children.length;
      cards.append(...entries.slice(shownCount, shownCount + GALLERY_PAGE_SIZE).map((entry) => buildCard(label, entry)));
      moreButton.hidden = cards.children.length === entries.length;
    };
    moreButton.onclick();
    return [cards, moreButton];
  }

  // Show the images of class `label` whose predicted class is among `predictions`.
  function openCellDialog(label, predictions) {
    const isCorrect = predictions.includes(label);
    const count = sumCounts(predictions.map((predicted) => counts[label].get(predicted) ?? 0));
    const entries = recordsByLabel[label].filter((item) => predictions.includes(item.predicted));
    const omittedCount = count - sumCounts(entries.map((item) => item.splitCount));
    const outcome = isCorrect ? ["answered rightly"] : ["taken for ", predictions.length > 1 ? "other classes" : buildClassLabel(predictions[0])];
    const comparedLabels = isCorrect ? [] : predictions.length > 1 ? [label] : [label, ...predictions];
    getElement("opened-title").replaceChildren(buildClassLabel(label), ", ", ...outcome);
    getElement("opened-body").replaceChildren(
      createElement("p", { className: "quiet" }, `${formatNumber(count)} of its ${formatNumber(sizes[label])} tests.`,
        !omittedCount ? "" : isCorrect ? " Only the most confident are shown." : " The page has no room for all their images."),
      ...buildGallery(label, entries, "behind"),
      ...comparedLabels.filter((item) => getCorrectExamples(item).length).flatMap((item) =>
        [createElement("h3", {}, "For comparison: ", buildClassLabel(item), ", answered rightly"), ...buildGallery(item, getCorrectExamples(item))]));
    dialog.showModal();
    dialog.scrollTop = 0;
  }

  const getWrongPredictions = (label) => [...counts[label].keys()].filter((predicted) => predicted !== label);

  function buildCell(label, predictions, inLastColumn) {
    const count = sumCounts(predictions.map((predicted) => counts[label].get(predicted)));
    const target = predictions.length > 1 ? "other classes" : names[predictions[0]];
    const title = `${names[label]} → ${target}: ${formatNumber(count)} of ${formatNumber(sizes[label])}`;
    const shade = `shade${Math.ceil((5 * count) / sizes[label])}${predictions[0] === label ? "" : " off"}`;
    const className = inLastColumn ? "others" : shade;
    return createElement("td", { className }, createElement("button", { title, ariaLabel: title, onclick: () => openCellDialog(label, predictions) }, count));
  }

  // Consecutive empty cells are merged, so the element count grows only with the non-zero cells.
  function buildMatrixRow(label, columnOfLabel, columnCount) {
    const row = createElement("tr", {}, createElement("th", { scope: "row", title: names[label] }, createElement("span", {}, names[label])));
    const predictions = [...counts[label].keys()];
    const otherPredictions = predictions.filter((predicted) => !columnOfLabel.has(predicted));
    const nonEmptyCells = predictions.filter((predicted) => columnOfLabel.has(predicted)).map((predicted) => [columnOfLabel.get(predicted), [predicted]]);
    if (otherPredictions.length) nonEmptyCells.push([columnOfLabel.size, otherPredictions]);
    let nextColumn = 0;
    for (const [index, cellPredictions] of nonEmptyCells.sort((a, b) => a[0] - b[0])) {
      if (index > nextColumn) row.append(createElement("td", { colSpan: index - nextColumn }));
      row.append(buildCell(label, cellPredictions, index === columnOfLabel.size));
      nextColumn = index + 1;
    }
    if (columnCount > nextColumn) row.append(createElement("td", { colSpan: columnCount - nextColumn }));
    return row;
  }

  // Each row sums to its class's test count: predictions outside `classes` go into a last column.
  function drawMatrix(classes) {
    const columnOfLabel = new Map(classes.map((label, index) => [label, index]));
    const headings = classes.map((label) => names[label]);
    if (classes.some((label) => getWrongPredictions(label).some((predicted) => !columnOfLabel.has(predicted)))) headings.push("all others");
    const matrix = document.querySelector(".matrix");
    const digits = Math.max(...classes.map((label) => String(Math.max(0, ...counts[label].values())).length), 1);
    matrix.style.setProperty("--columns", headings.length);
    matrix.style.setProperty("--digits", digits);
    matrix.style.setProperty("--letters", Math.max(0, ...headings.map((text) => text.length)));
    matrix.replaceChildren(
      createElement("thead", {}, createElement("tr", {}, createElement("th"), ...headings.map((title) => createElement("th", { scope: "col", title }, createElement("span", {}, title))))),
      createElement("tbody", {}, ...classes.filter((label) => sizes[label]).map((label) => buildMatrixRow(label, columnOfLabel, headings.length))));
    for (const scope of ["col", "row"]) abbreviateTruncatedHeadings([...matrix.querySelectorAll(`[scope=${scope}] span`)]);
  }

  function filterClasses(text) {
    const query = text.trim().toLowerCase();
    const isExactMatch = (label) => names[label].toLowerCase() === query;
    const rankedLabels = labelsByAccuracy.toSorted((a, b) => isExactMatch(b) - isExactMatch(a));
    const matches = new Set(rankedLabels.filter((label) => names[label].toLowerCase().includes(query)));
    document.querySelector("#classes ul").append(...rankedLabels.map((label) => rowOfLabel.get(label)));
    rowOfLabel.forEach((row, label) => (row.hidden = !matches.has(label)));
    const matchingCells = cells.filter(([a, b]) => matches.has(a) || matches.has(b)).sort((a, b) => b[2] - a[2]);
    const classes = [...new Set([...matches, ...matchingCells.flatMap(([a, b]) => [a, b])])];
    const drawnClasses = classes.slice(0, MAX_MATRIX_CLASSES);
    drawMatrix(query ? drawnClasses : drawnClasses.sort(compareLabels));
    let subsetNote = query ? "These are the classes found, and those confused with them." : "";
    if (drawnClasses.length < classes.length) subsetNote = `These are the ${MAX_MATRIX_CLASSES} worst classes: search for any other.`;
    getElement("part").textContent = subsetNote;
    return matches.size;
  }

  rowOfLabel.forEach((row, label) => {
    const samples = [...new Set([...getCorrectExamples(label), ...recordsByLabel[label]].map((item) => item.thumbnail))].filter(Boolean);
    row.querySelector(".samples").append(...samples.slice(0, 2).map((src) => createElement("img", { src, alt: "" })));
  });
  for (const button of document.querySelectorAll("[data-label]")) {
    const label = Number(button.dataset.label);
    const predictions = button.dataset.predicted ? [Number(button.dataset.predicted)] : getWrongPredictions(label);
    button.onclick = () => openCellDialog(label, predictions.length ? predictions : [label]);
  }
  dialog.onclick = (event) => event.target === dialog && dialog.close(); // on the backdrop
  getElement("search")?.addEventListener("input", ({ target }) => {
    document.querySelector(".confusions")?.toggleAttribute("hidden", target.value !== "");
    getElement("found").value = `${formatNumber(filterClasses(target.value))} of ${formatNumber(names.length)} classes`;
  });
  filterClasses("");
}

if (getElement("errors")) initErrorAnalysis(JSON.parse(getElement("errors").textContent));
