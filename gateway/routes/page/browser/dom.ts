type Content = Node | string;

/** Strings become text nodes, so nothing from a model or a user is ever read as markup. */
export function element(tag: string, className: string, ...children: Content[]): HTMLElement {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** An element that index.html is known to have. */
export function byId<Kind extends HTMLElement>(id: string): Kind {
  return document.getElementById(id) as Kind;
}

/** Leaves alone the children that stay, so that they keep their focus, selection and place on the screen. */
export function setChildren(parent: Element, children: Node[]): void {
  const wanted = new Set(children);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next: Node | null = parent.firstChild;
  for (const child of children) {
    if (child === next) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** The same for children that were drawn anew: each that looks like an old one gives way to that. */
export function redraw(parent: Element, children: HTMLElement[]): void {
  const old = new Map([...parent.children].map((child) => [child.outerHTML, child]));
  const kept = children.map((child) => {
    const twin = old.get(child.outerHTML);
    old.delete(child.outerHTML);
    return twin ?? child;
  });
  setChildren(parent, kept);
}

/** A screen reader announces a status each time that it is written. */
export function setText(node: Element, text: string): void {
  if (node.textContent !== text) node.textContent = text;
}

export function badge(tone: 'good' | 'warning' | 'bad' | 'plain', text: string, title = ''): HTMLElement {
  return Object.assign(element('span', `badge ${tone}`, text), { title });
}

/** A user's name for something. A long one loses its start, since IDs differ at their ends. */
export function name(text: string): HTMLElement {
  return Object.assign(element('span', 'name', element('bdi', '', text)), { title: text });
}

/** A row's last cell takes all the columns that are left. */
export function fillTable(table: HTMLElement, columns: Content[], rows: (Content | null)[][]): void {
  if (table.children.length === 0) table.append(element('thead', ''), element('tbody', ''));
  const [head, body] = table.children as unknown as [Element, Element];
  redraw(head, [element('tr', '', ...columns.map((column) => element('th', '', column)))]);
  const drawn = rows.map((row) => {
    const cells = row.map((content) => element('td', '', content ?? '–'));
    cells.at(-1)?.setAttribute('colspan', `${columns.length - row.length + 1}`);
    return element('tr', '', ...cells);
  });
  redraw(body, drawn);
}
