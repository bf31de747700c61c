import * as fc from "fast-check";
import { expect, test } from "vitest";
import { JobQueue } from "../../../src/engine/local/batching/job-queue.ts";
import {
  groupByPrefix,
  listOutputs,
  mergeSmallPrefixGroups,
  padBatch,
} from "../../../src/engine/local/batching/packing.ts";
import { range, sum } from "../../../src/util/numbers.ts";

const groups = fc.array(
  fc.record({
    promptLength: fc.constantFrom(1, 20, 150),
    lengths: fc.array(fc.integer({ min: 0, max: 120 }), { maxLength: 6 }),
  }),
  { maxLength: 5 },
);

test("every output is computed once, after exactly the tokens that precede it", async () => {
  const property = fc.property(groups, fc.constantFrom(32, 200, 4096), fc.boolean(), (specs, packTokens, merges) => {
    const sequences = specs.flatMap(({ promptLength, lengths }, group) =>
      lengths.map((length, member) => ({
        tokens: [...range(promptLength, 1000 * group), ...range(length, 100 * member)],
        outputs: range(length, promptLength - 1),
      })),
    );
    const separate = groupByPrefix(sequences, packTokens, 4 * packTokens);
    const prefixGroups = merges ? mergeSmallPrefixGroups(separate, packTokens, 4 * packTokens) : separate;
    const counts = sequences.map(({ outputs }) => outputs.map(() => 0));
    for (const { prefix, batches } of prefixGroups) {
      for (const unpadded of batches) {
        expect(unpadded.tokens.length <= packTokens || unpadded.segments.length === 1).toBe(true);
        const batch = padBatch(unpadded, 8);
        expect([batch.tokens.length % 8, sum(batch.segments.map(({ length }) => length))]).toEqual([
          0,
          batch.tokens.length,
        ]);
        for (const { sequence, index, row } of listOutputs(batch, sequences)) {
          const { start, prefix: inline } = batch.segments.find((segment) => segment.sequence === sequence);
          const shared = inline
            ? batch.tokens.slice(inline.start, inline.start + inline.length)
            : (prefix?.tokens ?? []);
          const position = sequences[sequence].outputs[index];
          expect(`${[...shared, ...batch.tokens.slice(start, row + 1)]}`).toBe(
            `${sequences[sequence].tokens.slice(0, position + 1)}`,
          );
          expect(batch.positions[row]).toBe(position);
          counts[sequence][index]++;
        }
      }
    }
    expect(counts.flat().filter((count) => count !== 1)).toEqual([]);
  });
  await fc.assert(property, { seed: 4, numRuns: 30 });
});

test("a group's prompt is computed once, however many micro-batches its responses fill", () => {
  const sequences = range(20).map((member) => ({
    tokens: [...range(100), ...range(60, member)],
    outputs: range(60, 99),
  }));
  const [group, ...others] = groupByPrefix(sequences, 64);
  expect([group.prefix.tokens.length, group.batches.length, others]).toEqual([99, 20, []]);
});

test("new jobs go first, and a rejected job is overtaken only by calls that hold cache", () => {
  const queue = new JobQueue();
  const started = [];
  const admit = (rejected, holder) =>
    queue.admit(
      ({ call }) => call !== rejected && started.push(call) > 0,
      (call) => call === holder,
    );
  for (const call of ["large", "small", "holder"]) queue.add({ call });
  admit("large", "holder");
  expect(started).toEqual(["holder"]);
  for (const call of ["new", "aborted"]) queue.add({ call });
  queue.remove("aborted");
  admit();
  expect([started, queue.length]).toEqual([["holder", "new", "large", "small"], 0]);
});
