import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import { loadRenderer } from "../../src/model/chat/renderer.ts";
import { locateModel, METADATA_FILE } from "../../src/model/checkpoint/metadata.ts";
import { openSafetensors } from "../../src/model/safetensors/tensors.ts";
import { openPolicy } from "../../src/pipeline/open-policy.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { writeJson } from "../../src/util/files.ts";
import { range } from "../../src/util/numbers.ts";
import { createTemporaryDirectory, type TinyModelOptions, writeTinyModel } from "../tiny-model.ts";

export const local = { device: "cpu", threads: 1, precision: "f32" } as const;
export const FORMAT = { layout: "plan+reasoning", aspects: DEFAULT_ASPECTS } as const;
export const PROMPT = { instruction: "write rain 12" };
export const EXAMPLE = {
  ...PROMPT,
  plan: { goal: "rain", info: "b", struct: "c", lang: "d", pres: "e" },
  reasoning: "so",
  answer: "rain falls",
};
export const LLAMA3_ROPE = {
  rope_type: "llama3",
  factor: 8,
  low_freq_factor: 1,
  high_freq_factor: 4,
  original_max_position_embeddings: 32,
};

/** Padding rows are so large that they would have the highest logit if they were exported unchanged. */
export function writeTinyBase(options: TinyModelOptions = {}) {
  const { paddingRowCount = 0 } = options;
  return writeTinyModel({
    words: ["rain", "write", "falls"],
    ...options,
    edit(name, data, shape) {
      options.edit?.(name, data, shape);
      // An adapter cannot scale the logits, so the base scales them to allow confident predictions.
      if (name === "model.norm.weight") data.set(data.map((value) => 3 * value));
      if (!/embed_tokens|lm_head/.test(name)) return;
      for (let i = data.length - paddingRowCount * shape[1]; i < data.length; i++) data[i] *= 30;
    },
  });
}

/** A checkpoint after a few steps on EXAMPLE, dated in the past. */
export async function writeTinyCheckpoint(base: string, { tuning = {}, steps = 3, learningRate = 3e-3 } = {}) {
  const { policy, renderer } = await openPolicy({ model: base, tuning, local });
  const rates = { learningRate, tokenLearningRate: learningRate };
  for (const _ of range(steps)) {
    await policy.backward([renderer.example(EXAMPLE)], () => -1);
    await policy.step({ ...rates, betas: [0.9, 0.999], epsilon: 1e-8, weightDecay: 0, clipNorm: 0, divisor: 1 });
  }
  const directory = join(await createTemporaryDirectory(), "checkpoint");
  await mkdir(directory);
  await policy.save(directory);
  await policy.close();
  const metadata = {
    version: 1,
    base,
    engine: "local",
    format: FORMAT,
    addsTokens: true,
    date: "2024-02-29",
    step: steps,
  };
  await writeJson(join(directory, METADATA_FILE), metadata);
  return directory;
}

/** Runs `model` on the local engine: the log-probabilities of `tokens` (default: EXAMPLE), and a greedy reply. */
export async function runModel(model: string, tokens?: number[]) {
  const { directory, pinnedName: name, checkpoint } = await locateModel(model);
  const untrained = { format: { layout: "answer", aspects: [] }, addsTokens: false, date: "2024-02-29" } as const;
  const renderer = await loadRenderer(directory, checkpoint?.metadata ?? untrained);
  const { tokenizer, chat } = renderer;
  const ids = tokens ?? renderer.example(EXAMPLE).tokens;
  const prefix = renderer.prompt(PROMPT);
  await using registry = new ModelRegistry({ local });
  const sampler = await (await registry.getLocalEngine()).openSampler({
    directory,
    name,
    tokenizer,
    checkpoint: checkpoint?.directory,
  });
  const [logprobs] = await sampler.logprobs([{ tokens: ids, trained: range(ids.length - 1, 1) }]);
  const request = { prefix, seeds: [0], maxTokens: 24, stops: chat.stops, temperature: 0 };
  const [[{ tokens: greedy }]] = await sampler.sample([request]);
  await sampler.close();
  return { renderer, prefix, tokens: ids, logprobs: [...logprobs], greedy };
}

export function computeMaxDifference(a: ArrayLike<number>, b: ArrayLike<number>) {
  if (a.length !== b.length || a.length === 0)
    throw new Error(`expected equal, non-zero lengths; received ${a.length} and ${b.length}`);
  return Math.max(...Array.from(a, (value, i) => Math.abs(value - b[i])));
}

export async function readTensors(path: string) {
  const file = await openSafetensors(path);
  const tensors = [];
  for (const name of file.listNames())
    tensors.push({ name, shape: file.getInfo(name).shape, data: await file.readFloat32(name) });
  await file.close();
  return tensors;
}

export async function createOutputPath() {
  return join(await createTemporaryDirectory(), "export");
}
