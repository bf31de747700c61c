// Performance optimizations must not change results.
import { beforeAll, describe, expect, onTestFinished, test, vi } from "vitest";
import { range } from "../../../../../src/util/numbers.ts";
import {
  createRandomTokens,
  createSequence,
  createTinyFiles,
  DEVICE,
  type Files,
  flattenRows,
  getMaxLogprobDifference,
  openTestPolicy,
  readGradients,
  readPolicyWeights,
  STEP,
} from "../../helpers.ts";

let files: Files;
// Narrower models run on one thread.
beforeAll(async () => {
  files = await createTinyFiles({ config: { hidden_size: 256 } });
});

const prompt = createRandomTokens(40);
const batch = range(8).map((i) => createSequence(prompt, createRandomTokens(39, i)));
const request = { prefix: prompt, seeds: range(16), maxTokens: 5, stops: [], temperature: 1 };

describe.skipIf(DEVICE !== "cpu")("on a CPU", () => {
  async function createTwoThreadPolicy() {
    const policy = await openTestPolicy(files, {}, { threads: 2, sizes: { packTokens: 80 } });
    const runPartitioned = vi.spyOn(policy.parts.adaptedModel.model.device, "runPartitioned");
    onTestFinished(() => runPartitioned.mockRestore());
    return { policy, runPartitioned };
  }

  test("two partitions sample the same tokens as one thread", async () => {
    const { policy, runPartitioned } = await createTwoThreadPolicy();
    const [actual] = await policy.sample([request]);
    expect(runPartitioned).toHaveBeenCalled();
    const [expected] = await (await openTestPolicy(files, {}, { threads: 1 })).sample([request]);
    expect(actual.map(({ tokens }) => tokens)).toEqual(expected.map(({ tokens }) => tokens));
    expect(await getMaxLogprobDifference(policy, request, actual)).toBeLessThan(1e-4);
  });

  test("two partitions give exactly the log-probabilities of a training pass, also after an abort", async () => {
    const { policy, runPartitioned } = await createTwoThreadPolicy();
    await expect(policy.logprobs(batch, { signal: AbortSignal.abort(new Error("Stop")) })).rejects.toThrow("Stop");
    const actual = await policy.logprobs(batch);
    expect(runPartitioned).toHaveBeenCalledTimes(2);
    const expected = batch.map(() => []);
    await policy.backward(batch, (sequence, index, logprob) => {
      expected[sequence][index] = logprob;
      return 0;
    });
    expect(flattenRows(actual)).toEqual(expected.flat());
  });

  test.each(["f32", "f16", "bf16"] as const)(
    "cached transposed weights track adapter updates in %s",
    async (precision) => {
      async function trainSteps(transposes: boolean) {
        const policy = await openTestPolicy(files, {}, { precision, sizes: { transposes, packTokens: 80 } });
        // This pass fails before any layer's transposed weights are written.
        await expect(policy.backward(batch, () => JSON.parse("{"))).rejects.toThrow(SyntaxError);
        for (const step of range(3)) {
          await policy.backward(batch, () => -1);
          expect(policy.parts.adaptedModel.transposedWeights?.isEmpty).toBe(transposes ? false : undefined);
          await policy.step(STEP);
          if (step === 1) await policy.sample([request]);
        }
        await policy.backward(batch, () => -1);
        return [await readGradients(policy), await readPolicyWeights(policy)];
      }
      expect(await trainSteps(true)).toEqual(await trainSteps(false));
    },
  );
});
