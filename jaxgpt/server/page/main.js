import { $, call, complain, element } from "./common.js";
import { drawCurve } from "./curve.js";
import { forgetSamples, showSamples } from "./samples.js";

// Training goes in requests of about this length, so that Stop and samples keep up with it.
const REQUEST_SECONDS = 3;
const FIRST_STEPS = 10;
const MOST_STEPS = 100000;
const REDRAW_MS = 250;
const NO_CURVE = { train: [], valid: [] };

let run = { status: "empty" };
let curve = NO_CURVE;
let doing = null; // "loading", "training" or "stopping"

const count = (n) => n.toLocaleString("en");
const numberIn = (id) => ($(id).value === "" ? undefined : Number($(id).value));

function render() {
  const empty = run.status === "empty";
  $("run").textContent = run.run;
  $("load").textContent =
    doing === "loading" ? "Loading…" : run.replaceable === false ? "Load as a new run" : "Load";
  $("load").disabled = doing !== null;
  $("train").textContent = { training: "Stop", stopping: "Stopping…" }[doing] ?? "Train";
  $("train").disabled = doing ? doing !== "training" : run.status !== "stopped";
  $("sample").disabled = empty;
  drawCurve($("curve"), curve, run.steps ?? 1000);
  if (empty) return;
  $("loaded").textContent =
    `${run.mode === "lines" ? "A list" : "Running text"} · vocabulary of ${count(run.vocabulary)}` +
    ` · ${count(run.parameters)} parameters.` +
    (run.replaceable ? "" : " This run is kept: new text begins a new run beside it.");
  $("progress").textContent = [
    `Step ${count(run.step)} of ${count(run.steps)}`,
    run.loss !== null && `loss ${run.loss.toFixed(4)}`,
    run.valid_loss !== null && `validation ${run.valid_loss.toFixed(4)}`,
    run.best_step && run.best_step < run.step && `keeping the best model, of step ${count(run.best_step)}`,
    { ok: "finished", diverged: "diverged" }[run.status],
  ].filter(Boolean).join(" · ");
  $("count").placeholder = run.sample.count;
  $("temperature").placeholder = run.sample.temperature;
}

async function refresh() {
  run = await call("/status");
  curve = run.status === "empty" ? NO_CURVE : await call("/curve");
  if ($("preset").length === 1) $("preset").append(...run.presets.map((name) => element("option", name)));
  render();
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
  await call("/load", { text: $("text").value, preset: $("preset").value || null, beside: !run.replaceable });
  forgetSamples();
  await refresh();
}

async function follow() {
  while (doing) {
    await refresh();
    await new Promise((resolve) => setTimeout(resolve, REDRAW_MS));
  }
}

async function train() {
  const until = Math.min(run.steps, run.step + (numberIn("steps") ?? Infinity));
  let now = run;
  follow().catch(complain);
  while (doing === "training" && now.step < until && now.status === "stopped") {
    const fit = now.train_seconds ? (REQUEST_SECONDS * now.step) / now.train_seconds : FIRST_STEPS;
    now = await call("/train", { steps: Math.min(Math.ceil(fit), until - now.step, MOST_STEPS) });
  }
  await refresh();
}

async function sample() {
  const prompt = $("prompt").value;
  const answer = await call("/sample", {
    prompt,
    count: numberIn("count"),
    temperature: numberIn("temperature"),
    seed: numberIn("seed") ?? Math.floor(Math.random() * 2 ** 32),
    pieces: true,
  });
  showSamples(answer, prompt, run.mode);
}

function onSubmit(id, action) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    $("error").hidden = true;
    action().catch(complain);
  };
}

onSubmit("load-form", () => busy("loading", load));
onSubmit("train-form", async () => {
  if (doing === null) return busy("training", train);
  doing = "stopping";
  render();
});
onSubmit("sample-form", sample);
onSubmit("unlock", () => {
  sessionStorage.token = $("token").value.trim();
  return refresh();
});
window.onresize = render;
refresh().catch(complain);
