// A review's work: what the browser keeps of it, and the table that it becomes.

const data = JSON.parse(document.getElementById("data").textContent);
const known = new Map(data.known);
const renamed = new Map(data.renamed);
const STORAGE_PREFIX = "ocl-jax review ";
const storageKey = STORAGE_PREFIX + document.querySelector("meta[name=review]").content;
const UNDOS_STORED = 10;

// The page's images, and then those of earlier work that the page lacks. A group lists their places.
let images;
// All that a reload restores. A tray holds unrelated images, so it cannot have a name.
let work;

const dropped = () => work.groups.at(-1);
const isOwn = (group) => group.edited && !group.tray;

/** A browser may forbid its storage, or have none left. */
function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

const stored = (key) => attempt(() => JSON.parse(localStorage.getItem(key)));

/** Takes up the stored work, and returns a notice if it was done on an earlier page in this folder. */
function restore() {
  const last = stored(storageKey);
  images = [...data.images];
  if (last?.edition === data.edition) {
    work = last;
    Object.assign(images, last.images);
    return "";
  }
  const groups = [...structuredClone(data.groups), { title: "Dropped", members: [], tray: true }];
  work = { edition: data.edition, update: data.update, groups, current: 0, undos: [], redos: [], given: [] };
  if (!last) return "";
  if (last.isSaved && last.update !== data.update) return `Your work on the earlier page is in ${last.saved.file}.`;
  return takeOver(last) ? "Your work on the earlier page in this folder is kept, in the first groups." : "";
}

/** Puts the groups that were edited on an earlier page first, and returns how many images they bring. */
function takeOver(last) {
  const places = new Map(images.map((image, place) => [image.id, place]));
  const placeOf = (old) => {
    const image = last.images[old];
    if (!places.has(image.id)) places.set(image.id, images.push(image) - 1);
    return places.get(image.id);
  };
  const own = last.groups.filter(isOwn).map((group, i) => {
    return { ...group, title: `Earlier group ${i + 1}`, members: group.members.map(placeOf) };
  });
  const gone = last.groups.at(-1).members.map(placeOf);
  const taken = new Set([...own.flatMap((group) => group.members), ...gone]);
  for (const group of work.groups) group.members = group.members.filter((image) => !taken.has(image));
  work.groups = [...own, ...work.groups.filter((group) => group.members.length || group === dropped())];
  dropped().members = gone;
  work.given = last.given.map(placeOf);
  work.saved = last.saved;
  return taken.size;
}

/** Stores the work, and returns whether that succeeded. Saved reviews make room for it. */
function keep() {
  if (!work.undos.length && !work.redos.length && !stored(storageKey)) return true;
  const edited = [...work.groups.filter(isOwn), dropped()].flatMap((group) => group.members);
  const extra = [...images.keys()].slice(data.images.length);
  const named = Object.fromEntries([...edited, ...work.given, ...extra].map((image) => [image, images[image]]));
  const store = (steps) => {
    const [undos, redos] = [work.undos, work.redos].map((all) => (steps ? all.slice(-steps) : []));
    const content = JSON.stringify({ ...work, undos, redos, images: named, isSaved: isSaved() });
    return attempt(() => localStorage.setItem(storageKey, content)) !== null;
  };
  if (store(UNDOS_STORED) || store(0)) return true;
  for (const key of attempt(() => Object.keys(localStorage)) ?? []) {
    if (key !== storageKey && key.startsWith(STORAGE_PREFIX) && stored(key)?.isSaved) localStorage.removeItem(key);
  }
  return store(0);
}

/** Returns the class that `update` makes of a name, which may be none, and a word on that. */
function meaningOf(name) {
  if (!name) return { label: "", note: "" };
  const plain = (text) => text.replace(/^(-?\d+)[.,]0{1,2}$/, "$1").replace(/\s+/g, " ");
  const names = [...known.keys(), ...renamed.keys()];
  const same = names.includes(name) ? name : (names.find((one) => plain(one) === plain(name)) ?? name);
  const refusal = (why) => ({ label: "", note: `Not learned: ${why}` });
  const letters = name.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");
  if (data.noLabel.includes(letters)) return refusal(`"${name}" means that an image has no label.`);
  if (new RegExp(data.notAName, "u").test(name)) return refusal(`"${name}" is a spreadsheet's error, and no name.`);
  if (renamed.get(same) === "") return refusal(`the class ${same} was removed. "ocl-jax revoke" allows it again.`);
  if (renamed.has(same)) {
    const label = renamed.get(same);
    return { label, note: `The class ${same} is now ${label}, so these will be learned as ${label}.` };
  }
  return { label: same, note: `These will be learned as the ${known.has(same) ? "known" : "new"} class ${same}.` };
}

/** Returns the label of each image that the table lists. An empty one takes the image's label back. */
function decisions() {
  // What an earlier table named may have been learned since, so it goes back to what it was.
  const labels = new Map(work.given.map((image) => [image, images[image].label ?? ""]));
  for (const image of dropped().members) if (images[image].label || labels.has(image)) labels.set(image, "");
  for (const { name, members } of work.groups) {
    const { label } = meaningOf(name);
    if (label) for (const image of members) labels.set(image, label);
  }
  return labels;
}

/** Returns a checksum of the decisions, whatever their order. */
function checksum() {
  const hash = (text) => [...text].reduce((sum, letter) => Math.imul(sum ^ letter.codePointAt(0), 16777619), 1);
  return [...decisions()].reduce((sum, [image, label]) => sum + hash(label + images[image].id), 0);
}

const isSaved = () => work.saved?.checksum === checksum();

/** Returns the table, and notes it as saved under a name that no earlier download has. */
function savedTable() {
  const time = new Date(Math.max(Date.now(), (work.saved?.time ?? 0) + 1000));
  const labels = decisions();
  const cell = (text) => `"${text.replace(/^(?='*(\s*[=+\-@]|[\t\r]))/, "'").replaceAll('"', '""')}"`;
  const rows = [...labels].map(([image, label]) => {
    return [images[image].path, label, images[image].id, time.toISOString()].map(cell).join(",");
  });
  const stamp = time.toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-");
  work.given = [...labels.keys()];
  work.saved = { file: `labels-${stamp}.csv`, time: time.getTime(), checksum: checksum() };
  return `\ufeff${[data.columns.join(","), ...rows].join("\r\n")}\r\n`;
}
