// Elements and tables. Strings become text nodes, and are never parsed as markup.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "rect", "text", "title"]);

/** el("td.name", {title: "..."}, children...). The attributes may be left out; those named on... are handlers. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const range = (count) => Array.from({ length: count }, (_, at) => at);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const whole = (number) => number.toLocaleString("en");
const counted = (number, plural) => `${whole(number)} ${number === 1 ? plural.replace(/s( and .*)?$/, "") : plural}`;
const percent = (fraction) => (100 * fraction).toFixed(2);
const signed = (text) => (text > 0 ? `+${text}` : `${text}`.replace("-", "−"));
const css = (fraction) => `${100 * fraction}%`;
const collator = new Intl.Collator("en", { numeric: true });

/** A sortable table, a page at a time, of rows that are numbers. `show(rows)` changes them.

A column has a `title`, a `value(row)` to sort by, and perhaps a `cell(row)` and a `kind` (name or text).
*/
function table(columns, rows, { size = 8, by = null } = {}) {
  let descending = by && !by.kind;
  let page = 0;
  let sorted;
  const body = el("tbody");
  const pager = el("div.row.pager");
  const tag = (name, column) => (column.kind ? `${name}.${column.kind}` : name);
  const heads = columns.map((column) => {
    const onclick = () => {
      descending = by === column ? !descending : !column.kind;
      by = column;
      show(rows);
    };
    return el(tag("th", column), el("button", { onclick }, column.title));
  });

  function turn(to) {
    page = to;
    const shown = sorted.slice(page * size, (page + 1) * size);
    const cells = (row) => columns.map((column) => el(tag("td", column), (column.cell ?? column.value)(row)));
    body.replaceChildren(...shown.map((row) => el("tr", cells(row))));
    back.disabled = !page;
    on.disabled = (page + 1) * size >= rows.length;
    place.textContent = `${whole(page * size + 1)}–${whole(page * size + shown.length)} of ${whole(rows.length)}`;
    pager.replaceChildren(...(rows.length > size ? [place, back, on] : []));
  }

  function show(chosen) {
    sorted = rows = chosen;
    if (by) {
      const keys = rows.map(by.value);
      const compare = typeof keys[0] === "string" ? collator.compare : (a, b) => a - b;
      const sign = descending ? -1 : 1;
      sorted = range(rows.length).sort((a, b) => sign * compare(keys[a], keys[b])).map((at) => rows[at]);
    }
    heads.forEach((head, at) => {
      head.ariaSort = columns[at] !== by ? null : descending ? "descending" : "ascending";
    });
    turn(0);
  }

  const place = el("small");
  const back = el("button", { onclick: () => turn(page - 1), "aria-label": "Previous page" }, "←");
  const on = el("button", { onclick: () => turn(page + 1), "aria-label": "Next page" }, "→");
  show(rows);
  const node = el("div", el("div.scroll", el("table", el("thead", el("tr", heads)), body)), pager);
  return Object.assign(node, { show });
}
