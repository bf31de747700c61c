// Branching against plain sampling, a higher temperature and planning without selection, on NoveltyBench's prompts.
//
//   node bench/writing.mjs curated.jsonl [--prompts 50] [--drafts 4] [--max-tokens 64] [--model M] [--output DIR]
//
// Drafts and scores are stored in the output directory, so the same command resumes.
import { hash } from "node:crypto";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { embed, readExamples, score, writeAll } from "../src/index.ts";
import { bootstrapMean } from "../src/metrics/statistics.ts";
import { writeJson } from "../src/util/files.ts";
import { dot, mean, range, splitIntoChunks } from "../src/util/numbers.ts";

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    prompts: { type: "string", default: "50" },
    drafts: { type: "string", default: "4" },
    "max-tokens": { type: "string", default: "64" },
    model: { type: "string", default: "HuggingFaceTB/SmolLM2-135M-Instruct" },
    output: { type: "string", default: "runs/bench-writing" },
  },
});
if (positionals.length !== 1) throw new Error("Name the file of prompts, such as NoveltyBench's curated.jsonl");
const { model, output } = flags;
const n = Number(flags.drafts);
const maxTokens = Number(flags["max-tokens"]);

/** The first is the baseline. */
const METHODS = {
  "Plain sampling": { mode: "plain" },
  "Temperature 1.2, top-p 0.95": { mode: "plain", temperature: 1.2, topP: 0.95 },
  "Planning, no selection": { selector: "none" },
  Branching: {},
};

// Evenly spaced, since the file is sorted by category.
const { rows } = await readExamples(positionals[0]);
const promptCount = Math.min(Number(flags.prompts), rows.length);
const instructions = range(promptCount).map(
  (i) => rows[Math.floor((i * rows.length) / promptCount)].example.instruction,
);
const prompts = join(output, "prompts.jsonl");
mkdirSync(output, { recursive: true });
writeFileSync(prompts, instructions.map((instruction) => `${JSON.stringify({ instruction })}\n`).join(""));

/** For each prompt: Emb (100 × the mean pairwise cosine distance), mean quality, and tokens. */
async function computePromptMetrics(lines) {
  const items = lines.flatMap(({ instruction, drafts }) =>
    drafts.map(({ answer }) => ({ prompt: { instruction }, answer })),
  );
  const vectors = splitIntoChunks(
    await embed({ embedder: "sentence-transformers/all-MiniLM-L6-v2", texts: items.map(({ answer }) => answer) }),
    n,
  );
  const scores = splitIntoChunks(await score({ quality: { type: "fluency", model }, items }), n);
  return lines.map(({ usage, drafts }, i) => ({
    emb: 100 * mean(vectors[i].flatMap((a, draftIndex) => vectors[i].slice(0, draftIndex).map((b) => 1 - dot(a, b)))),
    quality: mean(scores[i]),
    tokens: usage.completionTokens / n,
    words: mean(drafts.map(({ answer }) => answer.split(/\s+/).length)),
  }));
}

const results = [];
for (const [index, [name, settings]] of Object.entries(METHODS).entries()) {
  const start = performance.now();
  const file = join(output, `drafts-${index}.jsonl`);
  const { failed } = await writeAll({
    ...settings,
    model,
    prompts,
    output: file,
    n,
    maxTokens,
    seed: 0,
    concurrency: 8,
  });
  if (failed.length > 0) throw new Error(failed[0].reason);
  const written = readFileSync(file, "utf8")
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));
  const lines = instructions.map((text) => written.find(({ instruction }) => instruction === text));
  const scoresPath = join(output, `scores-${hash("sha256", JSON.stringify(lines)).slice(0, 16)}.json`);
  if (!existsSync(scoresPath)) await writeJson(scoresPath, await computePromptMetrics(lines));
  results.push({ name, measures: JSON.parse(readFileSync(scoresPath, "utf8")) });
  console.error(`${name}: ${Math.round((performance.now() - start) / 1000)} s`);
}

const plain = results[0].measures;
const plainEmb = mean(plain.map(({ emb }) => emb));
function formatInterval(values, digits) {
  const { value, low, high } = bootstrapMean(values);
  return `${value.toFixed(digits)} [${low.toFixed(digits)}, ${high.toFixed(digits)}]`;
}
const table = results.map(({ name, measures }) => {
  const getColumn = (key) => measures.map((computePromptMetrics) => computePromptMetrics[key]);
  const formatGain = (key, digits) =>
    measures === plain
      ? ""
      : formatInterval(
          getColumn(key).map((value, i) => value - plain[i][key]),
          digits,
        );
  const ratio = (mean(getColumn("emb")) / plainEmb).toFixed(2);
  const sizes = [mean(getColumn("words")).toFixed(0), formatInterval(getColumn("tokens"), 0)];
  return [
    name,
    formatInterval(getColumn("emb"), 1),
    ratio,
    formatGain("emb", 1),
    formatInterval(getColumn("quality"), 2),
    formatGain("quality", 2),
    ...sizes,
  ];
});
const header = ["", "Emb", "× plain", "Emb − plain", "Quality", "Quality − plain", "Words", "Sampled tokens a draft"];
console.log(
  `${model}, ${promptCount} prompts, ${n} drafts each of at most ${maxTokens} tokens, 95% intervals over prompts.\n`,
);
for (const row of [header, header.map(() => "---"), ...table]) console.log(`| ${row.join(" | ")} |`);
