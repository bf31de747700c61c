import { expect, test } from "vitest";
import {
  createRandomTokens,
  createSequence,
  createTinyFiles,
  flattenRows,
  getRelativeError,
  openTestPolicy,
  readGradients,
} from "../../helpers.ts";

test("a loss that is 2³⁰ times smaller gives the same gradient, scaled", async () => {
  const policy = await openTestPolicy(await createTinyFiles({ config: { num_hidden_layers: 1 } }));
  const gradients = [];
  for (const scale of [1, 2 ** -30]) {
    await policy.backward([createSequence(createRandomTokens(5), createRandomTokens(28, 1))], () => -scale);
    gradients.push(flattenRows(Object.values(await readGradients(policy))).map((value) => value / scale));
  }
  expect(getRelativeError(gradients[1], gradients[0])).toBeLessThan(1e-3);
});
