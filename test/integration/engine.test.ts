import { readFileSync } from "node:fs";
import { expect, onTestFinished, test } from "vitest";
import { openLocalEngine } from "../../src/engine/local/engine.ts";
import { resolveModel } from "../../src/model/hub/resolve.ts";
import { loadTokenizer } from "../../src/model/tokenizer/tokenizer.ts";
import { deviceSchema } from "../../src/util/device.ts";
import { mean, range } from "../../src/util/numbers.ts";

// Made by make_real.py, beside it.
const reference = JSON.parse(readFileSync(new URL("../fixtures/engine/real.json", import.meta.url), "utf8"));
const device = deviceSchema.parse(process.env.DPWRITER_TEST_DEVICE ?? "cpu");

const errorOf = (found: Iterable<number>, expected: number[] = reference.f32) =>
  mean(Array.from(found, (value, i) => Math.abs(value - expected[i])));
const perplexityOf = (logprobs) => Math.exp(-mean(logprobs));

// Bounds are multiples of the error that transformers itself has in bf16.
test.each([
  ["auto", {}, 1],
  ["q8", { quantize: "q8" }, 4],
  ["q4", { quantize: "q4" }, 25],
  ["libtorch in bf16", { backend: "torch", precision: "bf16" }, 1],
  ["libtorch with q4", { backend: "torch", quantize: "q4" }, 25],
] as const)("%s: log-probabilities are near transformers' in f32", async (name, settings, bound) => {
  const { dir } = await resolveModel(reference.model);
  const engine = await openLocalEngine({ device, precision: "auto", ...settings });
  const model = await engine.openSampler({ dir, name: reference.model, tokenizer: await loadTokenizer(dir) });
  onTestFinished(() => model.close());
  const { tokens, f32, bf16 } = reference;
  const [found] = await model.logprobs([{ tokens, trained: range(f32.length, 1) }]);
  const figures = (values) => `error ${errorOf(values).toFixed(4)}, perplexity ${perplexityOf(values).toFixed(2)}`;
  console.info(`${name}: ${figures(found)}; transformers in bf16: ${figures(bf16)}; in f32: ${figures(f32)}`);
  expect(errorOf(found)).toBeLessThan(bound * errorOf(bf16));

  // Which tokens are drawn differs between CPUs, so there are enough for the mean to settle.
  const prefix = tokens.slice(0, 45);
  const [[drawn]] = await model.sample([{ prefix, seeds: [1], maxTokens: 48, stops: [], temperature: 1 }]);
  const [trainer] = await model.logprobs([{ tokens: [...prefix, ...drawn.tokens], trained: range(48, 45) }]);
  expect(errorOf(trainer, drawn.logprobs)).toBeLessThan(Math.min(2 * bound, 8) * errorOf(bf16));
});
