// Samples coloured by probability, and the attention behind the token that is pointed at.
import { $, call, complain, count, element } from "./common.js";

const HINT =
  "Point at a token, tap it, or reach it with Tab and the arrow keys, to see what the model looked at when it picked it.";
const percent = (p) => `${(100 * p).toFixed(1)}%`;
const visible = (text) => JSON.stringify(text).slice(1, -1).replaceAll(" ", "␣") || "…";
const mean = (rows) => rows[0].map((_, t) => rows.reduce((sum, row) => sum + row[t], 0) / rows.length);

let pointed = null;
let pinned = null; // A token that was tapped or focused stays when the pointer leaves.
let asking = false;

export function showSamples(answer, prompt, mode) {
  const rows = answer.samples.map((sample, row) => {
    const given = answer.prompt_pieces.map((piece) => token(piece, mode));
    const drawn = answer.pieces[row].map((piece, at) => {
      const span = token(piece, mode);
      const p = sample.probabilities[at];
      const target = { span, p, piece, prompt, sample, at, model: answer.model };
      span.classList.add("drawn");
      span.style.setProperty("--p", percent(Math.sqrt(p)));
      span.tabIndex = at ? -1 : 0;
      span.onpointerenter = (event) => event.pointerType === "mouse" && point(target);
      span.onfocus = span.onclick = () => point((pinned = target));
      return span;
    });
    const line = element("div", "", "sample");
    line.append(...given, ...drawn);
    line.onpointerleave = (event) => event.pointerType === "mouse" && point(pinned);
    return line;
  });
  point((pinned = null));
  $("samples").className = mode;
  $("samples").replaceChildren(...rows);
  $("source").textContent =
    `Sampled when the run was at step ${count(answer.model.step)}` +
    ("new" in answer ? `: ${answer.new} new, ${answer.in_training_data} in the training data.` : ".");
  $("results").hidden = false;
}

$("samples").onkeydown = ({ key, target }) => {
  ({ ArrowLeft: target.previousSibling, ArrowRight: target.nextSibling })[key]?.focus();
  if (key === "Escape") point((pinned = null));
};
document.addEventListener("click", ({ target }) => target.closest(".drawn, aside") || point((pinned = null)));
$("head").onchange = () => pointed && explain();

export function forgetSamples() {
  $("results").hidden = true;
}

function token(piece, mode) {
  if (piece !== "\n") return element("span", piece);
  return element("span", mode === "lines" ? "" : piece, "break");
}

function point(target) {
  if (target && target === pointed) return;
  pointed = target;
  document.querySelector(".attending")?.classList.remove("attending");
  document.querySelector(".chosen")?.classList.remove("chosen");
  $("results").classList.toggle("pinned", pinned !== null);
  $("next").replaceChildren();
  $("picked").textContent = target ? `“${visible(target.piece)}” was picked with probability ${percent(target.p)}.` : HINT;
  target?.span.classList.add("chosen");
  if (target) explain();
}

// One request at a time: a pointer that sweeps over a text asks only about where it has got to.
async function explain() {
  if (asking) return;
  asking = true;
  const target = pointed;
  const { prompt, sample, at, model } = target;
  const inspection = await call("/attention", { ...model, prompt, tokens: sample.tokens.slice(0, at) }).catch(complain);
  asking = false;
  if (pointed !== target) return pointed && explain();
  if (inspection) showAttention(target, inspection);
  if (target === pinned) target.span.scrollIntoView({ block: "nearest" }); // Clear of the panel.
}

function showAttention({ span }, inspection) {
  const names = inspection.attention.flatMap((heads, layer) => heads.map((_, head) => `layer ${layer}, head ${head}`));
  if (names.join() !== [...$("head")].slice(1).map((option) => option.text).join()) {
    $("head").replaceChildren($("head")[0], ...names.map((name) => element("option", name)));
  }
  const heads = inspection.attention.flat();
  const weights = heads[$("head").selectedIndex - 1] ?? (heads.length ? mean(heads) : []);
  const largest = Math.max(...weights, Number.MIN_VALUE);
  [...span.parentNode.children].forEach((other, t) => {
    other.style.setProperty("--weight", (0.8 * (weights[t - inspection.dropped] ?? 0)) / largest);
  });
  // A plugin's block may have no attention.
  span.parentNode.classList.toggle("attending", heads.length > 0);
  $("next").replaceChildren(
    element("p", "Before temperature, the likeliest were:", "note"),
    ...inspection.next.slice(0, 6).flatMap(({ token, probability }) => {
      const bar = element("i");
      bar.style.width = percent(probability);
      return [element("b", visible(token)), bar, element("span", percent(probability))];
    }),
  );
}
