// The encoders against their references, on the device that DPWRITER_TEST_DEVICE names.
import { expect, test } from "vitest";
import { embed } from "../../../src/index.ts";
import { ModelRegistry } from "../../../src/registry/model-registry.ts";
import { openClassifier } from "../../../src/scoring/equivalence/classifier.ts";
import { splitIntoChunks } from "../../../src/util/numbers.ts";
import {
  computeMaxError,
  createModelVariant,
  getFixturePath,
  local,
  readFixture,
  TOLERANCE,
} from "../../scoring/helpers.ts";

const { texts, bert, deberta } = await readFixture("expected.json");

test.each(["mean", "cls", "max", "lasttoken"])("BERT with %s pooling equals sentence-transformers", async (mode) => {
  const embedder = await createModelVariant("bert", { "1_Pooling/config.json": { pooling_mode: mode } });
  expect(computeMaxError(await embed({ embedder, texts, local }), bert[mode])).toBeLessThan(TOLERANCE);
});

test("the classifier's probabilities equal transformers', batched and unbatched", async () => {
  await using registry = new ModelRegistry({ local });
  const settings = {
    type: "classifier",
    model: getFixturePath("deberta"),
    tokenizer: getFixturePath("deberta"),
  } as const;
  const classifier = await registry.getOrOpen(settings, () => openClassifier(registry, settings));
  const pairs = deberta.pairs.map(([a, b]) => [texts[a], texts[b]]);
  const unbatched = await Promise.all(pairs.map(async (pair) => (await classifier.probabilities([pair]))[0]));
  // Batches of three, because the software driver stalls on matmuls with five or six columns.
  const batched = (await Promise.all(splitIntoChunks(pairs, 3).map((batch) => classifier.probabilities(batch)))).flat();
  expect(computeMaxError([unbatched, batched], [deberta.probabilities, deberta.probabilities])).toBeLessThan(TOLERANCE);
});
