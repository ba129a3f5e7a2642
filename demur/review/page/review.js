// Class and file names are users' text: they reach the page only as text nodes.
const $ = (id) => document.getElementById(id);
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
// New for each tab, so that two tabs never hold the same item.
// Kept for the tab's life, so that a reload gets back the item that it held.
const reviewer = (sessionStorage.reviewer ??= `page-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`);
const examples = new Map();
const steps = [];
let classes = [], matches = [], chosen = 0, item = null, view = "review", busy = false;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function call(path, body) {
  const response = await fetch(`v1/reviews/${path}`, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${sessionStorage.token ?? ""}` },
    body: body instanceof FormData ? body : body && JSON.stringify({ reviewer, ...body }),
  });
  if (response.status === 401) show("login");
  if (!response.ok) throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  return response.headers.get("content-type").startsWith("image/") ? response.blob() : response.json();
}

// One action at a time: a second key press must not decide an image that nobody has seen yet.
async function exclusively(action, quietly = false) {
  if (busy) return;
  document.querySelector("main").ariaBusy = String((busy = true));
  if (!quietly) $("notice").textContent = "";
  try {
    await action();
  } catch (error) {
    if (error.status !== 401 || sessionStorage.token) $("notice").textContent = error.message;
  } finally {
    document.querySelector("main").ariaBusy = String((busy = false));
  }
}

function show(name) {
  view = name;
  for (const id of ["login", "review", "try", "status"]) $(id).hidden = id !== name;
  for (const tab of document.querySelectorAll("nav button")) tab.ariaCurrent = String(tab.dataset.view === name);
}

async function picture(image, blob) {
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(blob);
  image.hidden = !(await image.decode().then(() => true, () => false));
}

function reason({ flags }) {
  if (flags.ood && flags.misclassification) return "Unlike the training images, and the model is unsure";
  if (flags.ood) return "Unlike the training images";
  return flags.misclassification ? "The model is unsure" : "Accepted, and drawn at random for the audit";
}

function guess({ label, probability }, key) {
  const pictures = element("span", { className: "examples" });
  if (!examples.get(label)?.length) examples.set(label, []);
  const fill = (urls) => pictures.replaceChildren(...urls.map((src) => element("img", { src, alt: "" })));
  if (examples.get(label).length) fill(examples.get(label));
  else call(`examples?${new URLSearchParams({ label })}`).then((urls) => (examples.set(label, urls), fill(urls)), () => {});
  const text = element("span", { className: "text" }, element("b", {}, label), " ", element("small", {}, percent(probability)));
  text.append(element("meter", { value: probability }));
  if (!key) return element("div", { className: "guess" }, text, pictures);
  return element("button", { className: "guess", onclick: () => decide("class", label) }, element("kbd", {}, key), text, pictures);
}

async function next() {
  item = null;
  const answer = await call("next", {});
  if (answer.item) {
    const { id, name, created, prediction } = answer.item;
    await picture($("image"), await call(`${id}/image`));
    $("name").textContent = [name, new Date(created).toLocaleString()].filter(Boolean).join(" · ");
    $("why").textContent = reason(prediction);
    $("guesses").replaceChildren(...prediction.top_k.map((entry, i) => guess(entry, i ? `${i + 1}` : "1 ↵")));
    $("search").value = "";
    search();
  }
  item = answer.item;
  document.activeElement.blur();
  $("pending").textContent = answer.pending || "";
  $("item").hidden = !item;
  $("empty").hidden = Boolean(item);
  $("undo").hidden = !steps.length;
  $("last").textContent = `Undo: ${steps.at(-1)?.text}`;
}

function step(action, body, text) {
  exclusively(async () => {
    if (!item) return;
    try {
      await call(`${item.id}/${action}`, body);
      steps.push({ id: item.id, text });
    } catch (error) {
      if (error.status !== 409 && error.status !== 404) throw error;
      $("notice").textContent = error.message;
    }
    await next();
  });
}

function decide(kind, label = null) {
  step("verdict", { kind, label }, label ?? (kind === "none" ? "none of these" : kind));
}

function undo() {
  exclusively(async () => {
    if (!steps.length) return;
    await call(`${steps.pop().id}/undo`, {}).finally(next);
  });
}

function search(move = 0) {
  const typed = $("search").value.trim().normalize().toLowerCase();
  const rank = (name) => (name.toLowerCase() === typed ? -1 : name.toLowerCase().indexOf(typed));
  const guessed = $("search").value || classes.length > 15 ? [] : [...$("guesses").querySelectorAll("b")].map((b) => b.textContent);
  const found = classes.filter((name) => name.toLowerCase().includes(typed) && !guessed.includes(name));
  matches = typed || classes.length <= 15 ? found.sort((a, b) => rank(a) - rank(b)).slice(0, 12) : [];
  chosen = move && (chosen + move + matches.length) % matches.length;
  $("matches").replaceChildren(...matches.map((name, i) => {
    const key = !typed && i < 6 ? [element("kbd", {}, `${i + 4}`), " "] : [];
    return element("button", { className: typed && i === chosen ? "chosen" : "", onclick: () => decide("class", name) }, ...key, name);
  }));
}

function press(key) {
  const actions = {
    n: () => decide("none"),
    u: () => decide("unusable"),
    s: () => step("skip", {}, "skip"),
    z: undo,
    "/": () => $("search").focus(),
  };
  const number = key === "enter" ? 1 : Number(key);
  const label = number > 3 ? matches[number - 4] : item?.prediction.top_k[number - 1]?.label;
  if (label !== undefined) decide("class", label);
  else actions[key]?.();
  return label !== undefined || key in actions;
}

function tryImage(file) {
  exclusively(async () => {
    show("try");
    $("tried").hidden = true;
    const form = new FormData();
    form.append("image", file);
    const result = await call("try", form);
    await picture($("tried-image"), result.review?.queued ? await call(`${result.id}/image`) : file);
    $("tried-name").textContent = `${file.name} · ${result.id}`;
    $("decision").textContent = result.review ? "Sent to review" : `Accepted as ${result.label}`;
    const lost = result.review?.reason ? `. It was not queued: the store is ${result.review.reason}` : "";
    $("tried-why").textContent = result.review ? `${reason(result)}${lost}.` : "Neither flag was raised.";
    $("tried-guesses").replaceChildren(...result.top_k.map((entry) => guess(entry)));
    $("tried").hidden = false;
  });
}

async function status() {
  const live = await call("status"), error = live.accepted_error, minutes = Math.round(live.oldest_pending_seconds / 60);
  $("drift").className = live.alarms.length ? "alarm" : "";
  $("drift").textContent = live.alarms.length ? `Traffic has drifted: ${live.alarms.join(", ").replaceAll("_", " ")}` : "No drift detected";
  const audit = error ? `${percent(error.low, 1)} to ${percent(error.high, 1)}, from ${error.audited} audits` : "No audits decided yet";
  $("figures").replaceChildren(...[
    ["Error among accepted", error ? percent(error.value, 1) : "–", `${audit}. Calibrated at ${percent(live.calibrated_accepted_error, 1)}.`],
    ["Review rate", live.images ? percent(live.review_rate, 1) : "–", `Calibrated at ${percent(live.calibrated_review_rate, 1)}.`],
    ["Waiting", live.pending.toLocaleString(), live.pending ? `The oldest for ${minutes.toLocaleString()} min.` : ""],
    ["Images seen", live.images.toLocaleString(), `Under policy ${live.policy}.`],
  ].map(([title, value, note]) => element("div", {}, title, element("b", {}, value), element("small", {}, note))));
}

function open(name) {
  exclusively(async () => {
    classes = await call("classes");
    show(name);
    await { review: next, status }[name]?.();
  });
}

document.addEventListener("keydown", (event) => {
  if (view !== "review" || event.ctrlKey || event.metaKey || event.altKey || event.repeat || event.isComposing) return;
  if (event.target !== $("search")) {
    const activatesButton = event.key === "Enter" && event.target.tagName === "BUTTON";
    if (!activatesButton && press(event.key.toLowerCase())) event.preventDefault();
  } else if (event.key === "Enter" && $("search").value.trim() && matches.length) decide("class", matches[chosen]);
  else if (event.key === "ArrowDown" || event.key === "ArrowUp") search(event.key === "ArrowDown" ? 1 : -1);
  else if (event.key === "Escape") $("search").blur();
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  if (event.dataTransfer.files.length) tryImage(event.dataTransfer.files[0]);
});
for (const tab of document.querySelectorAll("nav button")) tab.onclick = () => open(tab.dataset.view);
for (const button of document.querySelectorAll("[data-key]")) button.onclick = () => press(button.dataset.key);
$("search").oninput = () => search();
$("file").onchange = () => $("file").files.length && tryImage($("file").files[0]);
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  open("review");
};
setInterval(() => {
  if (document.hidden) return;
  if (view === "review" && !item) exclusively(next, true);
  if (view === "status") status().catch((error) => ($("notice").textContent = error.message));
}, 2000);

// The token rides in the fragment, which is never sent to a server, and then leaves the address bar.
function start() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) sessionStorage.token = token;
  history.replaceState(null, "", location.pathname);
  open("review");
}
addEventListener("hashchange", start);
start();
