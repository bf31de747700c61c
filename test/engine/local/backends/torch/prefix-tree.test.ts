import * as fc from "fast-check";
import { expect, test } from "vitest";
import { createDecodeBatch } from "../../../../../src/engine/local/backends/torch/sampling/decode-batch.ts";
import { ExtentAllocator } from "../../../../../src/engine/local/backends/torch/sampling/extent-allocator.ts";
import { PrefixTree } from "../../../../../src/engine/local/backends/torch/sampling/prefix-tree.ts";
import { range } from "../../../../../src/util/numbers.ts";
import { createRandom } from "../../../../../src/util/random.ts";

const listPath = (node) => (node.parent ? [...listPath(node.parent), node] : []);

test("extents never overlap, and freed ones merge into the whole range", async () => {
  const property = fc.property(
    fc.array(fc.integer({ min: -20, max: 40 }), { maxLength: 200, size: "max" }),
    (actions) => {
      const allocator = new ExtentAllocator();
      allocator.free(0, 300);
      const live = [];
      const isUsed = Array(300).fill(false);
      for (const action of actions) {
        if (action > 0) {
          const start = allocator.allocate(action);
          const firstFit = range(301 - action).find((index) => !isUsed.slice(index, index + action).includes(true));
          expect(start).toBe(firstFit);
          if (start !== undefined) live.push([start, action]);
          if (start !== undefined) isUsed.fill(true, start, start + action);
        } else if (live.length > 0) {
          const [[start, length]] = live.splice(-action % live.length, 1);
          allocator.free(start, length);
          isUsed.fill(false, start, start + length);
        }
      }
      for (const [start, length] of live) allocator.free(start, length);
      expect(allocator.allocate(300)).toBe(0);
    },
  );
  await fc.assert(property, { seed: 2, numRuns: 30 });
});

test("under any limit, a sequence's slots hold the entries of its own tokens", async () => {
  const property = fc.property(fc.nat(), fc.constantFrom(300, 1500, 20_000), (seed, maxSlotCount) => {
    const random = createRandom(seed);
    const pickBelow = (limit) => Math.floor(random() * limit);
    const tree = new PrefixTree(maxSlotCount, {
      isStale: () => random() < 0.3,
      grantSlots: (count) => (random() < 0.2 ? count >> 1 : count),
    });
    // An entry depends on every token up to its own, as a key does.
    const computeEntries = (tokens) => {
      let hash = 0;
      return tokens.map((token) => (hash = (hash * 31 + token + 1) % 1_000_003));
    };
    const cache = [];
    const history = [[]];
    const live = [];
    for (const _ of range(60)) {
      if (live.length > 0 && random() < 0.4) tree.release(live.splice(pickBelow(live.length), 1)[0].leaf);
      const base = history[pickBelow(history.length)];
      const added = range([0, 1, 9, 300][pickBelow(4)]).map(() => pickBelow(3));
      const tokens = [0, ...base.slice(1, random() < 0.7 ? 900 : pickBelow(base.length)), ...added];
      const inserted = tree.insertPrefix(tokens, {}, live.length === 0);
      if (!inserted) continue;
      const { slots, sharedLength, sourceSlots } = inserted;
      const entries = [
        ...sourceSlots.map((slot) => cache[slot]),
        ...computeEntries(tokens).slice(sharedLength + sourceSlots.length),
      ];
      for (const [i, entry] of entries.entries()) cache[slots[sharedLength + i]] = entry;
      for (const node of listPath(inserted.leaf)) node.isPending = false;

      const leaf = tree.appendNode(inserted.leaf, 40, {}, false) ?? inserted.leaf;
      for (const token of leaf === inserted.leaf ? [] : range(1 + pickBelow(40)).map(() => pickBelow(3))) {
        tokens.push(token);
        cache[tree.appendToken(leaf, token)] = computeEntries(tokens).at(-1);
      }
      live.push({ leaf, tokens });
      history.push(tokens);
      for (const sequence of live) {
        const actual = listPath(sequence.leaf).flatMap((node) =>
          cache.slice(node.start, node.start + node.tokens.length),
        );
        expect(actual.join()).toBe(computeEntries(sequence.tokens).join());
      }
    }
    for (const { leaf } of live) tree.release(leaf);
    expect(tree.usedSlotCount).toBe(0);
  });
  await fc.assert(property, { seed: 3, numRuns: 20 });
});

test("32 branches share one copy of their prefix, and read it in one segment", () => {
  const tree = new PrefixTree(10_000, { isStale: () => false, grantSlots: (count) => count });
  const { leaf: prefix } = tree.insertPrefix(range(300), {}, false);
  const rows = range(32).map((token) => {
    tree.acquire(prefix);
    const leaf = tree.appendNode(prefix, 10, {}, false);
    return { token, position: 300, slot: tree.appendToken(leaf, token), leaf };
  });
  expect(tree.usedSlotCount).toBe(300 + 32 * 10);
  expect(createDecodeBatch(rows, 32).shape).toEqual({
    rowCount: 32,
    segmentCount: 2 + 32,
    partCount: 3 * 32,
    maxPartsPerRow: 3,
  });
  expect(tree.insertPrefix([...range(300), 7, 99], {}, false)).toMatchObject({
    sharedLength: 300,
    sourceSlots: [rows[7].slot],
  });
});
