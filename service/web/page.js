// Polls the camera status every 500 ms. Server data is inserted as text, never as HTML.
const sections = new Map();

function getOrCreateSection(name) {
  if (!sections.has(name)) {
    const section = document.querySelector("template").content.firstElementChild.cloneNode(true);
    section.querySelector(".name").textContent = name;
    document.querySelector("main").append(section);
    sections.set(name, section);
  }
  return sections.get(name);
}

function setState(section, className, label, score = "") {
  section.className = className;
  section.querySelector(".state").textContent = label;
  section.querySelector(".score").textContent = score;
}

function createEventRow(event) {
  const row = document.createElement("tr");
  const duration = event.end === null ? "open" : `${(event.end - event.start).toFixed(1)} s`;
  const start = new Date(event.start_utc).toLocaleString();
  const peak = event.end === null ? "" : event.peak_score?.toFixed(2) ?? "";
  for (const text of [event.id, event.kind, start, duration, peak])
    row.insertCell().textContent = text;
  return row;
}

function describeAdaptation({ adaptation }) {
  if (!adaptation) return "";
  const [x, y] = adaptation.shift;
  const notes = [
    (x || y) && `The camera has moved by ${Math.round(Math.hypot(x, y))} pixels.`,
    adaptation.gain !== 1 && `Exposure is corrected by a factor of ${adaptation.gain}.`,
    adaptation.provisional && "This light was never learned, so screening is provisional.",
  ];
  return notes.filter(Boolean).join(" ");
}

function renderCamera(camera) {
  const section = getOrCreateSection(camera.name);
  if (camera.state === "screening") {
    const className = camera.alarm ? "alarm" : "normal";
    setState(section, className, className, `score ${camera.score.toFixed(2)}`);
  } else {
    setState(section, "off", `not screening: ${camera.state.replace("_", " ")}`);
  }
  section.querySelector(".failure").textContent = camera.failure ?? describeAdaptation(camera);
  const image = section.querySelector("img");
  const url = new URL(`picture/${camera.name}?frame=${camera.frame}`, location).href;
  if (camera.frame !== null && image.complete && image.src !== url) image.src = url;
  section.querySelector("tbody").replaceChildren(...camera.events.map(createEventRow));
}

async function refreshStatus() {
  try {
    // `fetch` rejects a URL with credentials, which a relative URL would inherit.
    const url = location.origin + location.pathname + "status";
    const response = await fetch(url, { signal: AbortSignal.timeout(3000) });
    (await response.json()).forEach(renderCamera);
  } catch {
    for (const section of sections.values()) setState(section, "off", "ood-edge is not responding");
  }
  setTimeout(refreshStatus, 500);
}

refreshStatus();
