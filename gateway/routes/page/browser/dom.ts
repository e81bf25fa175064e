/** Strings become text nodes, so nothing from a model or a user is ever read as markup. */
export function element(tag: string, className: string, ...children: (Node | string)[]): HTMLElement {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** An element that index.html is known to have. */
export function byId<Kind extends HTMLElement>(id: string): Kind {
  return document.getElementById(id) as Kind;
}

export function count(amount: number, noun: string): string {
  return `${amount.toLocaleString('en')} ${noun}${amount === 1 ? '' : 's'}`;
}

export function badge(tone: 'good' | 'warning' | 'plain', text: string): HTMLElement {
  return element('span', `badge ${tone}`, text);
}

/** A row's last cell takes all the columns that are left. */
export function table(columns: string[], rows: (Node | string | null)[][]): HTMLElement {
  const head = element('tr', '', ...columns.map((column) => element('th', '', column)));
  const body = rows.map((row) => {
    const cells = row.map((content) => element('td', '', content ?? '–'));
    cells.at(-1)?.setAttribute('colspan', `${columns.length - row.length + 1}`);
    return element('tr', '', ...cells);
  });
  return element('table', '', element('thead', '', head), element('tbody', '', ...body));
}
