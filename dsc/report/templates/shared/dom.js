"use strict";
// DOM helpers. User-supplied names are inserted as text only, never as HTML.
const getElement = (id) => document.getElementById(id);
const formatNumber = (count) => count.toLocaleString("en");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const sortNames = (names) => names.toSorted(new Intl.Collator("en", { numeric: true }).compare); // c2 before c10
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);

function addClickHandlers(handlerOfId) {
  for (const [id, handler] of Object.entries(handlerOfId)) getElement(id).addEventListener("click", () => handler());
}
