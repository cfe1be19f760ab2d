// The review page. Names and paths only ever become text nodes and attribute values.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const known = new Map(data.known);
const storageKey = `ocl-jax review ${data.id}`;
const UNDOS_STORED = 10;

// All that a reload restores. A tray holds unrelated images, so it cannot have a name.
const work = JSON.parse(attempt(() => localStorage.getItem(storageKey)) ?? "null") ?? {
  groups: [...data.groups, { title: "Dropped", members: [], tray: true }],
  current: 0,
  earlier: [],
};
const selected = new Set();
let cursor = 0;
let isKept = true;
let savedTable = null;

const group = () => work.groups[work.current];
const labelOf = (one) => (one.name ? `${one.title}: ${one.name}` : one.title);
const namedGroups = () => work.groups.filter((one) => one.name && one.name.toLowerCase() !== "ignore");
const target = () => work.groups[byId("target").value || -1];

/** A browser may forbid its storage, or have none left. */
function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

// Changes.

function change(edit) {
  work.earlier.push(structuredClone({ groups: work.groups, current: work.current }));
  const before = group();
  const next = edit() ?? before;
  work.groups = work.groups.filter((one) => one.members.length || one.tray);
  const place = work.groups.indexOf(next);
  show(place < 0 ? Math.min(work.current, work.groups.length - 1) : place, next === before ? cursor : 0);
}

function moveSelected(to) {
  const from = group();
  to.members = to.members.concat(from.members.filter((image) => selected.has(image)));
  from.members = from.members.filter((image) => !selected.has(image));
}

const actions = {
  drop: () => change(() => moveSelected(work.groups.at(-1))),
  move: () => change(() => moveSelected(target())),
  split() {
    change(() => {
      const numbers = work.groups.map((one) => Number(one.title.split(" ")[1]) || 0);
      const fresh = { title: `Group ${Math.max(...numbers) + 1}`, members: [], near: group().near };
      moveSelected(fresh);
      const place = group().tray ? work.groups.findIndex((one) => one.tray) : work.current + 1;
      work.groups.splice(place, 0, fresh);
      return fresh;
    });
    byId("name").focus();
    byId("hint").textContent = "Type the new group's name. Esc leaves it without one, and Ctrl+Z undoes the split.";
  },
  merge: () =>
    change(() => {
      const [from, to] = [group(), target()];
      to.members = to.members.concat(from.members.splice(0));
      if (!to.tray) to.name ||= from.name;
      return to;
    }),
  undo() {
    const last = work.earlier.pop();
    work.groups = last.groups;
    show(last.current);
  },
  save() {
    const link = document.createElement("a");
    savedTable = table();
    link.href = URL.createObjectURL(new Blob([savedTable], { type: "text/csv" }));
    link.download = data.table;
    link.click();
    showState();
  },
};

function rename() {
  const name = byId("name").value.trim();
  if (name === (group().name ?? "")) return;
  work.earlier.push(structuredClone({ groups: work.groups, current: work.current }));
  group().name = name;
  // The buttons stay as they are, since the click that ended the typing may be on one.
  showNames();
  showState();
  keep();
}

// The table.

function table() {
  const cell = (text) => `"${text.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;
  const rows = namedGroups().flatMap((one) =>
    one.members.map((image) => `${cell(data.images[image].path)},${cell(one.name)}\r\n`),
  );
  return `\ufeffpath,label\r\n${rows.join("")}`;
}

// What is shown.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function picture(content) {
  return element("img", { loading: "lazy", alt: "", src: `data:image/jpeg;base64,${content}` });
}

const cells = new Map();

function cellOf(image) {
  if (!cells.has(image)) {
    const { path, caption } = data.images[image];
    const properties = { id: `image-${image}`, role: "option", title: `${caption}\n${path}` };
    cells.set(image, element("div", properties, picture(data.thumbnails[image]), caption));
  }
  return cells.get(image);
}

function show(place, cursorAt = 0) {
  const previousTarget = byId("target").selectedOptions[0]?.dataset.title;
  work.current = place;
  selected.clear();
  const { members, title, tray, name } = group();
  cursor = Math.max(Math.min(cursorAt, members.length - 1), 0);
  showMembers(members.map(cellOf));
  if (!cursorAt) byId("members").scrollTop = 0;
  byId("title").textContent = `${title}: ${members.length} image${members.length === 1 ? "" : "s"}`;
  byId("naming").hidden = Boolean(tray);
  byId("name").value = name ?? "";
  byId("hint").textContent = tray
    ? "These are not learned from. To label some, select them and press N, or split them off."
    : "The most typical come first. A name goes to all of them, so drop those that do not belong.";
  byId("groups").replaceChildren(
    ...work.groups.map((one, i) => {
      const first = one.members.slice(0, 1).map((image) => picture(data.thumbnails[image]));
      const properties = { ariaCurrent: String(i === place), onclick: () => show(i) };
      return element("button", properties, ...first, element("span"));
    }),
  );
  byId("groups").children[place].scrollIntoView({ block: "nearest" });
  const options = work.groups.map((one, i) => {
    const option = new Option(labelOf(one), i, false, one.title === previousTarget);
    option.dataset.title = one.title;
    return option;
  });
  byId("target").replaceChildren(...options.filter((_, i) => i !== place));
  showNames();
  keep();
  showState();
  byId("members").focus({ preventScroll: true });
}

/** Leaves the cells that stay where they are, so that a large group is not laid out afresh. */
function showMembers(wanted) {
  const [list, staying] = [byId("members"), new Set(wanted)];
  for (const cell of [...list.children]) if (!staying.has(cell)) cell.remove();
  let next = list.firstChild;
  for (const cell of wanted) {
    if (cell === next) next = next.nextSibling;
    else list.insertBefore(cell, next);
  }
}

function showNames() {
  work.groups.forEach((one, i) => {
    const text = byId("groups").children[i].lastChild;
    text.textContent = `${labelOf(one)} (${one.members.length})`;
    text.className = one.name ? "named" : "";
  });
  const names = new Set([...known.keys(), ...namedGroups().map((one) => one.name)]);
  byId("names").replaceChildren(...[...names].map((name) => new Option(name)));
  const { name, near } = group();
  const alike = [...known.keys()].find((one) => one.toLowerCase() === name?.toLowerCase());
  const shown = known.has(name) ? name : (alike ?? near);
  const relation = shown === name ? "Known" : alike ? "Spelled differently from the known" : "Nearest known";
  byId("near").textContent = shown ? `${relation} class: ${shown}` : "";
  byId("known").replaceChildren(...(known.get(shown) ?? []).filter(Boolean).map(picture));
}

function showState() {
  group().members.forEach((image, i) => {
    const [cell, isSelected] = [cellOf(image), String(selected.has(image))];
    if (cell.ariaSelected !== isSelected) cell.ariaSelected = isSelected;
    cell.classList.toggle("cursor", i === cursor);
  });
  byId("members").setAttribute("aria-activedescendant", `image-${group().members[cursor]}`);
  const named = namedGroups().reduce((sum, one) => sum + one.members.length, 0);
  const warning = isKept ? "" : " This browser cannot keep your work, so save it before you leave.";
  const saved = savedTable && savedTable === table() ? ` Saved as ${data.table} among your downloads.` : "";
  byId("status").textContent = `Images with a name: ${named}. Selected: ${selected.size}.${saved || warning}`;
  const possible = {
    drop: selected.size && group() !== work.groups.at(-1),
    split: selected.size,
    move: selected.size && target(),
    merge: !group().tray && target(),
    undo: work.earlier.length,
    save: named,
  };
  for (const [name, value] of Object.entries(possible)) byId(name).disabled = !value;
}

function keep() {
  if (!work.earlier.length && attempt(() => localStorage.getItem(storageKey)) === null) return;
  const content = JSON.stringify({ ...work, earlier: work.earlier.slice(-UNDOS_STORED) });
  isKept = attempt(() => localStorage.setItem(storageKey, content)) !== null;
}

// The mouse and the keyboard.

function select(place, { toggle = false, extend = false }) {
  const { members } = group();
  if (!(place in members)) return;
  const range = members.slice(Math.min(cursor, place), Math.max(cursor, place) + 1);
  if (extend) range.forEach((image) => selected.add(image));
  else if (toggle && !selected.delete(members[place])) selected.add(members[place]);
  cursor = place;
  showState();
  cellOf(members[place]).scrollIntoView({ block: "nearest" });
}

function selectAll(images) {
  selected.clear();
  images.forEach((image) => selected.add(image));
  showState();
}

const columns = () => getComputedStyle(byId("members")).gridTemplateColumns.split(" ").length;
const step = (by, event) => select(cursor + by, { extend: event.shiftKey });
const press = (id) => byId(id).click();
const keys = {
  arrowleft: (event) => step(-1, event),
  arrowright: (event) => step(1, event),
  arrowup: (event) => step(-columns(), event),
  arrowdown: (event) => step(columns(), event),
  " ": () => select(cursor, { toggle: true }),
  a: () => selectAll(group().members),
  escape: () => selectAll([]),
  j: () => show(Math.min(work.current + 1, work.groups.length - 1)),
  k: () => show(Math.max(work.current - 1, 0)),
  n: () => (group().tray ? press("split") : byId("name").select()),
  g: () => byId("target").focus(),
  d: () => press("drop"),
  delete: () => press("drop"),
  s: () => press("split"),
  m: (event) => press(event.shiftKey ? "merge" : "move"),
  u: () => press("undo"),
};

document.addEventListener("keydown", (event) => {
  const [key, place] = [event.key?.toLowerCase(), event.target];
  let action = Object.hasOwn(keys, key) && !(key === " " && place.matches("button")) && keys[key];
  if (event.ctrlKey || event.metaKey || event.altKey) {
    const isUndo = key === "z" && !(place === byId("name") && place.value);
    action = key === "s" ? () => (rename(), press("save")) : isUndo && (() => press("undo"));
  } else if (place.matches("input, select")) {
    const isDone = (key === "enter" || key === "escape") && !event.isComposing;
    action = isDone && (() => byId("members").focus());
  }
  if (!action) return;
  event.preventDefault();
  action(event);
});
byId("members").addEventListener("click", (event) => {
  const image = Number(event.target.closest("[role=option]")?.id.slice("image-".length));
  select(group().members.indexOf(image), { toggle: true, extend: event.shiftKey });
});
byId("name").addEventListener("change", rename);
byId("name").addEventListener("input", () => (byId("save").disabled = false));
addEventListener("pagehide", rename);
addEventListener("storage", (event) => {
  if (event.key !== storageKey || !event.newValue) return;
  Object.assign(work, JSON.parse(event.newValue)); // Another tab has the same review.
  show(work.current);
});
for (const [name, action] of Object.entries(actions)) byId(name).addEventListener("click", action);
show(work.current);
