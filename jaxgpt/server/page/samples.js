// Samples coloured by probability, and the attention behind the token under the pointer.
import { $, call, complain, element } from "./common.js";

const HINT = "Point at a token to see what the model looked at when it picked it.";
const percent = (p) => `${(100 * p).toFixed(1)}%`;
const visible = (text) => JSON.stringify(text).slice(1, -1).replaceAll(" ", "␣") || "…";
const mean = (rows) => rows[0].map((_, t) => rows.reduce((sum, row) => sum + row[t], 0) / rows.length);

let pointed = null;
let asking = false;

export function showSamples(answer, prompt, mode) {
  const rows = answer.samples.map((sample, row) => {
    const given = answer.prompt_pieces.map((piece) => token(piece, mode));
    const drawn = answer.pieces[row].map((piece, at) => {
      const span = token(piece, mode);
      const p = sample.probabilities[at];
      span.classList.add("drawn");
      span.style.setProperty("--p", percent(Math.sqrt(p)));
      span.onpointerenter = () => point({ span, p, piece, prompt, sample, at });
      return span;
    });
    const line = element("div", "", "sample");
    line.append(...given, ...drawn);
    line.onpointerleave = release;
    return line;
  });
  release();
  $("samples").className = mode;
  $("samples").replaceChildren(...rows);
  $("novelty").textContent =
    "new" in answer ? `${answer.new} new, ${answer.in_training_data} in the training data` : "";
  $("results").hidden = false;
}

export function forgetSamples() {
  $("results").hidden = true;
  $("head").length = 1;
}

function token(piece, mode) {
  if (piece !== "\n") return element("span", piece);
  return element("span", mode === "lines" ? "" : piece, "break");
}

function release() {
  pointed = null;
  document.querySelector(".attending")?.classList.remove("attending");
  document.querySelector(".chosen")?.classList.remove("chosen");
  $("picked").textContent = HINT;
  $("next").replaceChildren();
}

// One request at a time: a pointer that sweeps over a text asks only about where it has got to.
async function point(target) {
  pointed = target;
  if (asking) return;
  asking = true;
  const { prompt, sample, at } = target;
  const seen = await call("/attention", { prompt, tokens: sample.tokens.slice(0, at) }).catch(complain);
  asking = false;
  if (pointed !== target) return pointed && point(pointed);
  if (seen) showAttention(target, seen);
}

function showAttention({ span, p, piece }, seen) {
  if ($("head").length === 1) {
    seen.attention.forEach((heads, layer) =>
      heads.forEach((_, head) => $("head").add(element("option", `layer ${layer}, head ${head}`))),
    );
  }
  const heads = seen.attention.flat();
  const weights = heads[$("head").selectedIndex - 1] ?? (heads.length ? mean(heads) : []);
  const most = Math.max(...weights, Number.MIN_VALUE);
  [...span.parentNode.children].forEach((other, t) => {
    other.style.setProperty("--weight", (0.8 * (weights[t - seen.dropped] ?? 0)) / most);
    other.classList.toggle("chosen", other === span);
  });
  // A plugin's block may have no attention.
  span.parentNode.classList.toggle("attending", heads.length > 0);
  $("picked").textContent =
    `“${visible(piece)}” was picked with probability ${percent(p)}. ` +
    "Before temperature, the likeliest were:";
  $("next").replaceChildren(
    ...seen.next.slice(0, 6).flatMap(({ token, probability }) => {
      const bar = element("i");
      bar.style.width = percent(probability);
      return [element("b", visible(token)), bar, element("span", percent(probability))];
    }),
  );
}
