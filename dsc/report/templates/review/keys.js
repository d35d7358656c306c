// The review's keyboard shortcuts, besides those for navigation.
const KEY_HANDLERS = {
  a: requireVisibleCard((card) => setLabelAndAdvance(card.suggested)),
  r: requireVisibleCard((card) => setLabelAndAdvance(card.given)),
  v: requireVisibleCard((card) => card.alternative === null || setLabelAndAdvance(card.alternative)),
  x: requireVisibleCard(() => setLabelAndAdvance(OMITTED)),
  c: requireVisibleCard(openPicker),
  delete: requireVisibleCard(() => setLabel(undefined)),
  backspace: requireVisibleCard(() => setLabel(undefined)),
  u: undo,
  s: save,
};
