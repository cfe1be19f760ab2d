// What the review page shows and does. Names and paths only ever become text nodes and attribute values.

const byId = (id) => document.getElementById(id);
const selected = new Set();
let cursor = 0;
let isKept = true;
let targetTitle = null;
let knownEnlarged = 0;

const group = () => work.groups[work.current];
const labelOf = (one) => (one.name ? `${one.title}: ${one.name}` : one.title);
const target = () => work.groups[byId("target").value || -1];
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const snapshot = () => structuredClone({ groups: work.groups, current: work.current });

function say(text) {
  byId("notice").textContent = text;
}

// Changes.

function remember() {
  work.undos.push(snapshot());
  work.redos = [];
  group().edited = true;
}

/** Makes a change that can be undone. `edit` may return the group to show next. */
function change(edit, notice) {
  remember();
  const before = group();
  const next = edit() ?? before;
  work.groups = work.groups.filter((one) => one.members.length || one.tray);
  const place = work.groups.indexOf(next);
  show(place < 0 ? Math.min(work.current, work.groups.length - 1) : place, next === before ? cursor : 0);
  say(notice);
}

function moveSelected(to) {
  const from = group();
  to.members = to.members.concat(from.members.filter((image) => selected.has(image)));
  from.members = from.members.filter((image) => !selected.has(image));
  to.edited = true;
}

function moveTo(to) {
  const count = counted(selected.size, "image");
  const labels = [...selected].filter((image) => images[image].label).length;
  const takenBack = labels ? ` The update will take back ${counted(labels, "stored label")}.` : "";
  const notice = to === dropped() ? `Dropped ${count}.${takenBack}` : `Moved ${count} to ${labelOf(to)}.`;
  change(() => moveSelected(to), notice);
}

function travel(from, to, notice) {
  to.push(snapshot());
  const last = from.pop();
  work.groups = last.groups;
  show(last.current);
  say(notice);
}

const actions = {
  drop: () => moveTo(dropped()),
  move() {
    targetTitle = target().title;
    moveTo(target());
  },
  split() {
    const numbers = work.groups.map((one) => Number(one.title.split(" ")[1]) || 0);
    const fresh = { title: `Group ${Math.max(...numbers) + 1}`, members: [], near: group().near };
    const notice = `Split off ${counted(selected.size, "image")}. Type a name, or press Esc for none.`;
    change(() => {
      moveSelected(fresh);
      const place = group().tray ? work.groups.findIndex((one) => one.tray) : work.current + 1;
      work.groups.splice(place, 0, fresh);
      return fresh;
    }, notice);
    byId("name").focus();
  },
  merge() {
    const [from, to] = [group(), target()];
    targetTitle = to.title;
    const notice = `Merged ${labelOf(from)} into ${labelOf(to)}.`;
    change(() => {
      from.members.forEach((image) => selected.add(image));
      moveSelected(to);
      if (!to.tray) to.name ||= from.name;
      return to;
    }, notice);
  },
  enlarge() {
    byId("viewer").hidden = !byId("viewer").hidden;
    showState();
    byId("members").focus({ preventScroll: true });
  },
  undo: () => travel(work.undos, work.redos, "Undone."),
  redo: () => travel(work.redos, work.undos, "Redone."),
  save() {
    if (!decisions().size) return say("Nothing to save yet. Name a group, or drop an image whose label is wrong.");
    const href = URL.createObjectURL(new Blob([savedTable()], { type: "text/csv" }));
    element("a", { href, download: work.saved.file }).click();
    isKept = keep();
    showState();
    say(`To learn from it, run: ocl-jax update MODEL --labeled DOWNLOADS/${work.saved.file}`);
  },
};

function rename() {
  const name = byId("name").value.normalize("NFC").replaceAll("\u00a0", " ").trim();
  if (name === (group().name ?? "")) return;
  remember();
  group().name = name;
  // The buttons stay as they are, since the click that ended the typing may be on one.
  showNames();
  isKept = keep();
  showState();
  say("");
}

// What is shown.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function picture(copy) {
  return element("img", { loading: "lazy", alt: "", src: `data:image/jpeg;base64,${copy}` });
}

function addressOf(image) {
  const { path } = images[image];
  const parts = path.split(path.startsWith("/") ? "/" : "\\").map(encodeURIComponent);
  return path.startsWith("file:") ? path : `file:///${parts.join("/").replace(/^\//, "").replace(/^(\w)%3A/, "$1:")}`;
}

/** The page has no copy of an image that only earlier work holds. */
function thumbnail(image) {
  if (image in data.copies) return picture(data.copies[image]);
  return element("img", { loading: "lazy", alt: "", src: addressOf(image) });
}

const cells = new Map();

function cellOf(image) {
  if (!cells.has(image)) {
    const { path, caption } = images[image];
    const properties = { id: `image-${image}`, role: "option", title: `${caption}\n${path}` };
    cells.set(image, element("div", properties, thumbnail(image), caption));
  }
  return cells.get(image);
}

function show(place, cursorAt = 0, { isStored = false } = {}) {
  work.current = place;
  selected.clear();
  const { members, title, tray, name } = group();
  cursor = Math.max(Math.min(cursorAt, members.length - 1), 0);
  showMembers(members.map(cellOf));
  if (!cursorAt) byId("members").scrollTop = 0;
  byId("title").textContent = `${title}: ${counted(members.length, "image")}`;
  byId("naming").hidden = Boolean(tray);
  byId("name").value = name ?? "";
  byId("groups").replaceChildren(
    ...work.groups.map((one, i) => {
      const properties = { ariaCurrent: String(i === place), onclick: () => show(i) };
      return element("button", properties, ...one.members.slice(0, 1).map(thumbnail), element("span"));
    }),
  );
  byId("groups").children[place].scrollIntoView({ block: "nearest" });
  const options = work.groups.map((one, i) => new Option(labelOf(one), i, false, one.title === targetTitle));
  byId("target").replaceChildren(...options.filter((_, i) => i !== place));
  showNames();
  if (!isStored) isKept = keep();
  showState();
  say("");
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

/** Says what the update will do with the shown group, if it has this name. */
function showHint(name) {
  const { members, tray } = group();
  const { label, note } = meaningOf(name);
  const hasLabels = members.some((image) => images[image].label);
  let hint = "Not learned without a name. The most typical come first.";
  if (label) hint = `${note} Drop those that do not belong.`;
  else if (name) hint = note;
  else if (tray) hint = "These are not learned from. To label some, select them and press N.";
  if (group() === dropped()) hint = "These are not learned from, and a stored label among them is taken back.";
  else if (hasLabels && tray) hint = "These keep their labels. Select one, and drop it to take its label back, or press N to correct it.";
  else if (hasLabels && !label) hint += " Stored labels stay as they are.";
  byId("hint").textContent = hint;
  byId("hint").className = name && !label ? "warning" : "";
}

function showNames() {
  const labels = work.groups.map((one) => meaningOf(one.name).label);
  work.groups.forEach((one, i) => {
    const text = byId("groups").children[i].lastChild;
    text.textContent = `${labelOf(one)} (${one.members.length})`;
    text.className = labels[i] ? "named" : one.name ? "warning" : "";
  });
  const names = new Set([...known.keys(), ...labels.filter(Boolean)]);
  byId("names").replaceChildren(...[...names].map((name) => new Option(name)));
  showHint(group().name);
  const label = labels[work.current];
  const alike = [...known.keys()].find((one) => one.toLowerCase() === label.toLowerCase());
  const shown = known.has(label) ? label : (alike ?? group().near);
  const relation = shown === label ? "Known" : alike ? "Spelled differently from the known" : "Nearest known";
  byId("near").textContent = shown ? `${relation} class: ${shown}` : "";
  byId("known").replaceChildren(...(known.get(shown) ?? []).map(picture));
}

function showState() {
  group().members.forEach((image, i) => {
    const [cell, isSelected] = [cellOf(image), String(selected.has(image))];
    if (cell.ariaSelected !== isSelected) cell.ariaSelected = isSelected;
    cell.classList.toggle("cursor", i === cursor);
  });
  byId("members").setAttribute("aria-activedescendant", `image-${group().members[cursor]}`);
  const labels = [...decisions().values()];
  const named = labels.filter(Boolean).length;
  const takenBack = named < labels.length ? ` Labels to take back: ${labels.length - named}.` : "";
  const warning = isKept ? "" : " This browser cannot keep your work, so save it before you leave.";
  const saved = isSaved() ? ` Saved as ${work.saved.file}.` : warning;
  byId("status").textContent = `Images with a name: ${named}.${takenBack} Selected: ${selected.size}.${saved}`;
  const possible = {
    drop: selected.size && group() !== dropped(),
    split: selected.size,
    move: selected.size && target(),
    merge: !group().tray && target(),
    enlarge: group().members.length,
    undo: work.undos.length,
    redo: work.redos.length,
  };
  for (const [name, value] of Object.entries(possible)) byId(name).disabled = !value;
  showEnlarged();
}

/** Shows the cursor's image beside one of the known class: its file if the browser can, or else the copy. */
function showEnlarged() {
  const image = group().members[cursor];
  if (image === undefined) byId("viewer").hidden = true;
  if (byId("viewer").hidden) return;
  const [own, other] = byId("viewer").children;
  if (own.dataset.image !== String(image)) {
    const large = thumbnail(image);
    element("img", { src: addressOf(image), onload: ({ target }) => (large.src = target.src) });
    own.dataset.image = image;
    own.replaceChildren(large, element("figcaption", {}, images[image].caption));
  }
  own.classList.toggle("selected", selected.has(image));
  const example = byId("known").children[knownEnlarged] ?? byId("known").firstChild;
  other.hidden = !example;
  if (example) other.replaceChildren(example.cloneNode(), element("figcaption", {}, byId("near").textContent));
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
  e: () => press("enlarge"),
  escape: () => (byId("viewer").hidden ? selectAll([]) : press("enlarge")),
  j: () => show(Math.min(work.current + 1, work.groups.length - 1)),
  k: () => show(Math.max(work.current - 1, 0)),
  n: () => (group().tray ? press("split") : byId("name").select()),
  g: () => byId("target").focus(),
  d: () => press("drop"),
  delete: () => press("drop"),
  s: () => press("split"),
  m: (event) => press(event.shiftKey ? "merge" : "move"),
  u: (event) => press(event.shiftKey ? "redo" : "undo"),
};

function leaveField(isDiscarded) {
  if (isDiscarded) byId("name").value = group().name ?? "";
  showHint(byId("name").value.trim());
  byId("members").focus();
}

document.addEventListener("keydown", (event) => {
  const [key, place] = [event.key?.toLowerCase(), event.target];
  let action = Object.hasOwn(keys, key) && !(key === " " && place.matches("button")) && keys[key];
  if (event.ctrlKey || event.metaKey || event.altKey) {
    const isTyping = place === byId("name") && place.value !== (group().name ?? "");
    const button = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[key];
    action = key === "s" ? () => (rename(), press("save")) : !isTyping && button && (() => press(button));
  } else if (place.matches("input, select")) {
    const isDone = (key === "enter" || key === "escape") && !event.isComposing;
    action = isDone && (() => leaveField(key === "escape"));
  }
  if (!action) return;
  event.preventDefault();
  action(event);
});
byId("members").addEventListener("click", (event) => {
  const image = Number(event.target.closest("[role=option]")?.id.slice("image-".length));
  select(group().members.indexOf(image), { toggle: true, extend: event.shiftKey });
});
byId("members").addEventListener("dblclick", (event) => event.target.closest("[role=option]") && press("enlarge"));
byId("viewer").addEventListener("click", () => press("enlarge"));
byId("known").addEventListener("click", (event) => {
  knownEnlarged = [...byId("known").children].indexOf(event.target);
  byId("viewer").hidden = false;
  showState();
});
byId("target").addEventListener("change", () => (targetTitle = target().title));
byId("name").addEventListener("change", rename);
byId("name").addEventListener("input", () => showHint(byId("name").value.trim()));
addEventListener("pagehide", rename);
addEventListener("beforeunload", (event) => isKept || isSaved() || event.preventDefault());
addEventListener("storage", (event) => event.key === storageKey && event.newValue && start()); // From another tab.
for (const [name, action] of Object.entries(actions)) byId(name).addEventListener("click", action);

/** Stores nothing, or two tabs would answer each other for ever. */
function start() {
  const notice = restore();
  for (const image of cells.keys()) if (image >= data.images.length) cells.delete(image);
  show(work.current, 0, { isStored: true });
  say(notice);
}

start();
