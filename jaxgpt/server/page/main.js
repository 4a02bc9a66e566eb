import { $, Locked, call, complain, count, element } from "./common.js";
import { drawCurve } from "./curve.js";
import { forgetSamples, showSamples } from "./samples.js";

// Training goes in requests of about this length, so that Stop and samples keep up with it.
const REQUEST_SECONDS = 3;
const FIRST_STEPS = 10;
const MAX_STEPS = 100000;
const REDRAW_MS = 250;
const IDLE_MS = 1500;
const NO_CURVE = { train: [], valid: [] };

let run = { status: "empty", runs: [] };
let curve = NO_CURVE;
let doing = null; // "loading", "training" or "stopping"
let loaded = null; // The form as this page last loaded it.
let refreshed = Promise.resolve();

const numberIn = (id) => ($(id).value === "" ? undefined : Number($(id).value));
const nameOf = (path) => path.split(/[\\/]/).at(-1);
const form = () => ({ text: $("text").value, preset: $("preset").value || null });
const hasNewText = () => $("text").value !== "" && JSON.stringify(form()) !== loaded;
// The address holds the run, so each tab keeps its own through a reload.
const chosen = () => new URLSearchParams(location.search).get("run");
const choose = (path) => history.replaceState(null, "", path ? `?${new URLSearchParams({ run: nameOf(path) })}` : "/");

function offer(select, options) {
  const values = (all) => [...all].map((option) => option.value).join();
  if (values(options) !== values(select.options)) select.replaceChildren(...options);
}

function render() {
  const empty = run.status === "empty";
  offer($("run"), run.runs.map((path) => new Option(nameOf(path), path)));
  Object.assign($("run"), { value: run.run, title: run.run ?? "", disabled: doing !== null });
  $("load").textContent =
    doing === "loading" ? "Loading…" : run.replaceable === false ? "Load as a new run" : "Load";
  $("load").disabled = doing !== null;
  $("train").textContent =
    { training: "Stop", stopping: "Stopping…" }[doing] ?? (hasNewText() ? "Load and train" : "Train");
  $("train").disabled = doing ? doing !== "training" : !hasNewText() && (run.status !== "stopped" || run.training || !run.resumable);
  $("sample").disabled = empty;
  $("kept").hidden = !run.best_step;
  drawCurve($("curve"), curve, run.steps ?? 1000, run.best_step && [run.best_step, run.valid_loss]);
  if (empty) return;
  $("loaded").textContent =
    `${nameOf(run.run)} holds ${run.mode === "lines" ? "a list" : "running text"}, with a vocabulary of` +
    ` ${count(run.vocabulary)} and ${count(run.parameters)} parameters.` +
    (run.replaceable ? "" : " This run is kept: new text begins a new run beside it.");
  $("progress").textContent = progress();
  Object.assign($("count"), { placeholder: run.sample.count, max: run.max_count });
  $("temperature").placeholder = run.sample.temperature;
}

function progress() {
  if (!run.resumable && run.step === 0) return "This model was trained elsewhere, and can only be sampled here.";
  const training = run.training || doing === "training";
  const [step, loss] = (run.training && curve.train.at(-1)) || [run.step, run.loss];
  const stopped = run.step > 0 && "stopped";
  return [
    `Step ${count(step)} of ${count(run.steps)}`,
    training ? "training" : { ok: "finished", diverged: "diverged", stopped }[run.status],
    loss !== null && `loss ${loss.toFixed(4)}`,
    run.valid_loss !== null &&
      `validation ${run.valid_loss.toFixed(4)}${run.best_step ? ` at step ${count(run.best_step)}, whose model is kept` : ""}`,
  ].filter(Boolean).join(" · ");
}

async function fetchState() {
  const name = chosen();
  const now = await call(`/status${location.search}`).catch((error) => {
    if (error.status === 422) choose(null); // The server was started again on other runs.
    throw error;
  });
  if (name !== chosen()) return;
  choose(now.run);
  if (now.training || JSON.stringify(now) !== JSON.stringify(run)) {
    const all = now.status === "empty" ? NO_CURVE : await call(`/curve${location.search}`);
    // After a kill, the log can run ahead of the steps that were saved.
    const saved = (pairs) => pairs.filter(([step]) => now.training || step <= now.step);
    curve = { train: saved(all.train), valid: saved(all.valid) };
  }
  if (now.run !== run.run) forgetSamples();
  run = now;
  if ($("preset").length === 1) $("preset").append(...run.presets.map((name) => element("option", name)));
  render();
}

// One after another, so that an old answer never replaces a new one.
const refresh = () => (refreshed = refreshed.then(fetchState, fetchState));

// Other tabs, and a request from before a reload, change the run too.
async function follow() {
  for (let failed = false, waited = Infinity; ; waited += REDRAW_MS) {
    if ($("unlock").hidden && (doing || run.training || waited >= IDLE_MS)) {
      waited = 0;
      try {
        await refresh();
        if (failed) $("error").hidden = true;
        failed = false;
      } catch (error) {
        failed = !(error instanceof Locked);
        complain(error);
      }
    }
    await new Promise((resolve) => setTimeout(resolve, REDRAW_MS));
  }
}

async function busy(activity, work) {
  doing = activity;
  render();
  try {
    await work();
  } finally {
    doing = null;
    render();
  }
}

async function load() {
  await refresh();
  const text = form();
  const answer = await call("/load", { ...text, run: run.run, beside: !run.replaceable });
  loaded = JSON.stringify(text);
  choose(answer.run);
  forgetSamples();
  await refresh();
}

async function train() {
  let now = run;
  const until = Math.min(now.steps, now.step + (numberIn("steps") ?? Infinity));
  while (doing === "training" && now.step < until && now.status === "stopped") {
    const fit = now.train_seconds ? (REQUEST_SECONDS * now.step) / now.train_seconds : FIRST_STEPS;
    const steps = Math.min(Math.ceil(fit), until - now.step, MAX_STEPS);
    now = await call("/train", { run: now.run, loaded_at: now.loaded_at, step: now.step, steps });
  }
  await refresh();
}

async function sample() {
  const [prompt, asked] = [$("prompt").value, run];
  const answer = await call("/sample", {
    run: asked.run,
    loaded_at: asked.loaded_at,
    prompt,
    count: numberIn("count"),
    temperature: numberIn("temperature"),
    seed: numberIn("seed") ?? Math.floor(Math.random() * 2 ** 32),
    pieces: true,
  });
  if (asked.run === run.run) showSamples(answer, prompt, asked.mode);
}

function on(id, event, action) {
  $(id).addEventListener(event, (happened) => {
    happened.preventDefault();
    $("error").hidden = true;
    action().catch(complain);
  });
}

on("load-form", "submit", () => busy("loading", load));
on("train-form", "submit", async () => {
  if (doing === null && hasNewText()) await busy("loading", load);
  if (doing === null) return busy("training", train);
  doing = "stopping";
  render();
});
on("sample-form", "submit", sample);
on("unlock", "submit", () => {
  sessionStorage.token = $("token").value.trim();
  return refresh();
});
on("run", "change", () => {
  if (!hasNewText()) $("text").value = ""; // It belongs to the run that is left.
  choose($("run").value);
  return refresh();
});
$("load-form").oninput = window.onresize = render;
follow();
