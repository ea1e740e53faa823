// Everything from the server reaches the page as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

export function addCopy(parent, templateId) {
  return parent.appendChild(byId(templateId).content.firstElementChild.cloneNode(true));
}
