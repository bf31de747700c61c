// The behaviour that every engine must have. Each engine's tests call `describeConformance`.
import { describe, expect, test } from "vitest";
import type { Engine, Policy, PolicySpec, Step } from "../../src/engine/types.ts";
import { loadTokenizer } from "../../src/model/tokenizer/tokenizer.ts";
import { range, sum } from "../../src/util/numbers.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";

export const SEQUENCES = [
  { tokens: range(12, 40), trained: range(8, 4) },
  { tokens: [...range(4, 40), ...range(21, 70)], trained: [4, 5, 9, 10, 11, 20, 24] },
];
export const STEP: Step = {
  learningRate: 1e-3,
  tokenLearningRate: 0,
  betas: [0.9, 0.99],
  epsilon: 1e-8,
  weightDecay: 0,
  clipNorm: 0,
  divisor: 15,
};
const REQUEST = { prefix: range(6, 40), seeds: [11, 12, 13], temperature: 1, maxTokens: 10, stops: [0] };

export async function createPolicySpec(directory: string): Promise<PolicySpec> {
  const targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
  const tuning = { mode: "lora", rank: 16, alpha: 32, targets } as const;
  return {
    directory,
    name: directory,
    tokenizer: await loadTokenizer(directory),
    tuning,
    trainedTokens: [],
    seed: 1,
  };
}

export function getMaxDifference(a: readonly ArrayLike<number>[], b: readonly ArrayLike<number>[]) {
  expect(a.map(({ length }) => length)).toEqual(b.map(({ length }) => length));
  return Math.max(...a.flatMap((row, i) => Array.from(row, (value, t) => Math.abs(value - b[i][t]))));
}

export async function trainOneStep(policy: Policy, step: Partial<Step> = {}) {
  await policy.backward(SEQUENCES, () => -1);
  return policy.step({ ...STEP, ...step });
}

export async function saveToTemporaryDirectory(policy: Policy) {
  const directory = await createTemporaryDirectory();
  await policy.save(directory);
  return directory;
}

export function describeConformance(name: string, open: () => { engine: Engine; spec: PolicySpec }) {
  async function withPolicy<T>(action: (policy: Policy) => Promise<T>, overrides: Partial<PolicySpec> = {}) {
    const { engine, spec } = open();
    const policy = await engine.openPolicy({ ...spec, ...overrides });
    return action(policy).finally(() => policy.close());
  }
  const sumLogprobs = async (policy: Policy) => sum((await policy.logprobs(SEQUENCES)).map(sum));

  describe(`${name} conforms`, () => {
    test("samples are repeatable, differ by seed, and end at a length, an id or a text", () =>
      withPolicy(async (policy) => {
        const [[first, ...others], [repeated]] = await policy.sample([REQUEST, REQUEST]);
        expect(repeated.tokens).toEqual(first.tokens);
        expect(new Set([first, ...others].map(({ tokens }) => `${tokens}`)).size).toBe(3);
        expect(first).toMatchObject({ stop: "length", tokens: { length: 10 }, logprobs: { length: 10 } });

        const { tokenizer } = open().spec;
        const id = first.tokens.slice(1).find((token) => /^[!-~]+$/.test(tokenizer.decode([token]).trim())) as number;
        const text = tokenizer.decode([id]);
        const untilId = first.tokens.slice(0, first.tokens.indexOf(id) + 1);
        const end = range(10, 1).find((length) => tokenizer.decode(first.tokens.slice(0, length)).includes(text));
        const sampleWith = async (stops: object) => (await policy.sample([{ ...REQUEST, ...stops }]))[0][0];
        expect(await sampleWith({ stops: [id] })).toMatchObject({ stop: "stop", tokens: untilId });
        expect(await sampleWith({ stopTexts: [text] })).toMatchObject({
          stop: "stop",
          tokens: first.tokens.slice(0, end),
        });
        expect(await sampleWith({ stops: [id], stopTexts: ["never"] })).toMatchObject({
          stop: "stop",
          tokens: untilId,
        });
      }));

    test("the sampler agrees with the trainer, before and after a step", () =>
      withPolicy(async (policy) => {
        for (const _ of range(2)) {
          const [samples] = await policy.sample([REQUEST]);
          const { prefix } = REQUEST;
          const sequences = samples.map(({ tokens }) => ({
            tokens: [...prefix, ...tokens],
            trained: range(tokens.length, prefix.length),
          }));
          const sampled = samples.map(({ logprobs }) => logprobs);
          expect(getMaxDifference(await policy.logprobs(sequences), sampled)).toBeLessThan(1e-3);
          await trainOneStep(policy, { learningRate: 1e-2 });
        }
      }));

    test("the gradient callback is called once for each trained token, and a step descends that gradient", () =>
      withPolicy(async (policy) => {
        const expected = await policy.logprobs(SEQUENCES);
        const before = await sumLogprobs(policy);
        const actual = SEQUENCES.map(({ trained }) => trained.map(() => 0));
        await policy.backward(SEQUENCES, (sequence, index, logprob) => {
          actual[sequence][index] += logprob;
          return 1;
        });
        expect(getMaxDifference(actual, expected)).toBeLessThan(1e-4);
        expect(await policy.step(STEP)).toMatchObject({ applied: true });
        expect(await sumLogprobs(policy)).toBeLessThan(before - 0.1);
      }));

    test("gradients accumulate until the step, and are divided by its divisor", () =>
      withPolicy(async (policy) => {
        const onePass = await trainOneStep(policy, { learningRate: 0 });
        for (const sequence of SEQUENCES) await policy.backward([sequence], () => -1);
        const twoPasses = await policy.step({ ...STEP, divisor: 2 * STEP.divisor });
        expect((twoPasses.gradientNorm as number) / (onePass.gradientNorm as number)).toBeCloseTo(0.5, 3);
      }));

    test("a gradient that is not finite is dropped, and an aborted call rejects", () =>
      withPolicy(async (policy) => {
        const before = await sumLogprobs(policy);
        await policy.backward(SEQUENCES, (sequence) => (sequence === 0 ? Number.NaN : 1));
        expect(await policy.step(STEP)).toMatchObject({ applied: false });
        const signal = AbortSignal.abort(new Error("test abort"));
        await expect(policy.backward(SEQUENCES, () => 1, { signal })).rejects.toThrow("test abort");
        await expect(policy.sample([REQUEST], signal)).rejects.toThrow("test abort");
        expect(await sumLogprobs(policy)).toBeCloseTo(before, 4);
        await trainOneStep(policy);
        expect(await sumLogprobs(policy)).toBeGreaterThan(before + 0.1);
      }));

    test("a checkpoint resumes with its optimizer, gives the same samples, and serves as a frozen reference", async () => {
      const first = await withPolicy(async (policy) => {
        await trainOneStep(policy);
        const checkpoint = await saveToTemporaryDirectory(policy);
        const atSave = await policy.logprobs(SEQUENCES);
        const [samples] = await policy.sample([REQUEST]);
        await trainOneStep(policy, { weightDecay: 10 });
        return { checkpoint, atSave, samples, next: await policy.logprobs(SEQUENCES) };
      });
      const { checkpoint } = first;
      await withPolicy(
        async (policy) => {
          await trainOneStep(policy, { weightDecay: 10 });
          expect(getMaxDifference(await policy.logprobs(SEQUENCES), first.next)).toBeLessThan(1e-4);
          expect(getMaxDifference(await policy.logprobs(SEQUENCES, { under: "reference" }), first.atSave)).toBeLessThan(
            1e-4,
          );
        },
        { checkpoint, resume: true, reference: { checkpoint } },
      );
      const { engine, spec } = open();
      const sampler = await engine.openSampler({ ...spec, checkpoint });
      const [samples] = await sampler.sample([REQUEST]).finally(() => sampler.close());
      const getLogprobs = (continuations: typeof samples) => continuations.map(({ logprobs }) => logprobs);
      expect(getMaxDifference(getLogprobs(samples), getLogprobs(first.samples))).toBeLessThan(1e-4);
    });
  });
}
