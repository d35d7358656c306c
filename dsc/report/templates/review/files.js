// Saving the decisions as a CSV, and loading them from one.
const LAST_SAVE_KEY = "saved";
const TRUE_PATTERN = /^(true|yes|y|x|1)$/i;
const FALSE_PATTERN = /^(false|no|n|0)$/i;

// A page cannot observe whether a download completes, so only a file that it has read is verified.
function recordExport(name, isVerified) {
  writeStorage(LAST_SAVE_KEY, { name, isVerified, roundId: data.roundId, checksum: computeChecksum() });
}

// Return the last export if it has this round's rows and the current decisions, or else undefined.
function getCurrentExport() {
  const record = readStorage(LAST_SAVE_KEY);
  return record?.roundId === data.roundId && record.checksum === computeChecksum() ? record : undefined;
}

// Lines whose path lacks its URL query, by the digest of the full path. A report holds no query.
const redactedLines = Map.groupBy(Object.keys(data.pathDigests), (line) => data.pathDigests[line]);

async function computePathDigest(path) {
  const bytes = new Uint8Array(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(path)));
  return Array.from(bytes.slice(0, 10), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

// Copy the full paths from the CSV `text` into the redacted lines. They stay in memory only.
async function restorePaths(text) {
  if (!redactedLines.size || !crypto.subtle) return;
  const paths = parseTable(text).map(({ path = "" }) => path);
  const digests = await Promise.all(paths.map(computePathDigest));
  for (const [index, digest] of digests.entries()) {
    for (const line of redactedLines.get(digest) ?? []) {
      data.lines[line] = formatLine({ ...parseLine(data.lines[line]), path: paths[index] });
    }
    redactedLines.delete(digest);
  }
}

function describeMissingPaths() {
  if (!redactedLines.size) return "";
  if (!crypto.subtle) return "To save URLs that have a query, open this page as a file or over HTTPS.";
  return `This page omits the query of ${formatCount(redactedLines.size, "URL")}. To save, first load the CSV that dsc clean wrote with --out.`;
}

// Return a CSV line: as `dsc clean` wrote it, unless the user has decided its label.
function formatReviewedLine(text, line) {
  if (!decisions.has(line)) return text;
  const row = parseLine(text);
  const suggested = cellOfClass.get(decisions.get(line)) ?? OMITTED;
  const changed = suggested !== row.given;
  const confidence = suggested === OMITTED ? "" : "1.0";
  const finding = changed && suggested !== OMITTED ? "wrong label" : "";
  return formatLine({ ...row, suggested, confidence, changed, finding, reviewed: true });
}

function saveCsv() {
  loadAllDecisions();
  const time = new Date().toLocaleString("sv").replaceAll(":", ""); // the Swedish locale uses ISO 8601 order
  const name = `${["reviewed", data.fileName, ...time.split(" ")].filter(Boolean).join("-")}.csv`;
  const lines = [`${data.columns.join(",")}\n`, ...data.lines.map(formatReviewedLine)];
  const href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  createElement("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 600_000);
  recordExport(name, false);
}

// As in dsc's CSV reader: after a manual edit, `changed` is inconsistent with the two labels.
function isReviewed({ given, suggested, changed = "", reviewed = "" }) {
  return TRUE_PATTERN.test(reviewed) || (given === suggested ? TRUE_PATTERN : FALSE_PATTERN).test(changed);
}

// Return a function from a path in `fileRows` to its row in `pageRows`. If no path is in both, the
// file is from another root directory, and the longest relative path that ends its path matches.
function createRowMatcher(pageRows, fileRows) {
  const rowsByPath = new Map(pageRows.map((row) => [row.path, row]));
  if (fileRows.some(({ path }) => rowsByPath.has(path))) return (path) => rowsByPath.get(path);
  const splitPath = (path) => path.split(/[\\/]/);
  const rowsByRelativePath = new Map(pageRows.map((row) => [splitPath(row.path.slice(data.directory.length)).join("/"), row]));
  return (path) => splitPath(path).map((_, start, parts) => rowsByRelativePath.get(parts.slice(start).join("/"))).find(Boolean);
}

// Apply the decisions in the CSV `text` as one undo step, and return a status message.
function loadCsv(name, text) {
  const rows = parseTable(text);
  if (!["path", "given", "suggested"].every((column) => column in (rows[0] ?? {}))) {
    return `${name} was not loaded: it needs rows under the columns path, given and suggested.`;
  }
  const redacted = new Set([...redactedLines.values()].flat().map(Number));
  const pageRows = data.lines.map(parseLine).map((row, line) => ({ ...row, line }));
  const findRow = createRowMatcher(pageRows.filter(({ line }) => !redacted.has(line)), rows);
  const classOfCell = new Map(data.cells.map(([label, cell]) => [cell, label]));
  const pairs = [];
  let skippedCount = 0;
  for (const { path, suggested } of rows.filter(isReviewed)) {
    const row = findRow(path);
    const label = classOfCell.get(suggested) ?? suggested;
    // Reviewed, left-out and held-out lines have no keys.
    if (data.keys[row?.line]?.length && isValidLabel(label)) pairs.push([row.line, label]);
    else if (row?.suggested !== suggested) skippedCount += 1;
  }
  const replacedCount = applyDecisions(pairs).filter(({ before }) => before !== undefined).length;
  const suggestedOfPath = new Map(rows.map(({ path, suggested }) => [path, suggested]));
  const hasAllRows = data.lines.map(formatReviewedLine).map(parseLine).every(({ path, suggested }) => suggestedOfPath.get(path) === suggested);
  if (hasAllRows && decisions.size === new Map(pairs).size) recordExport(name, true);
  return [
    `Loaded ${formatCount(pairs.length, "decision")} from ${name}.`,
    replacedCount && `That replaced ${formatNumber(replacedCount)} of yours, which Undo brings back.`,
    skippedCount && `Skipped ${formatCount(skippedCount, "row")}: this page lacks the image or the class, or the image is held out or was reviewed before.`,
  ].filter(Boolean).join(" ");
}

function describeSaveStatus() {
  if (!decisions.size) return "Nothing to save yet";
  const record = getCurrentExport();
  if (record) return record.isVerified ? `Saved as ${record.name}` : `Download started: ${record.name}`;
  if (unpersistedEntries.size) return "Not saved, and this browser cannot keep it: save before you close";
  return "Kept in this browser, but not saved to a file";
}
