import * as fc from "fast-check";
import { expect, test } from "vitest";
import { planAllocations } from "../../../../../src/engine/local/backends/ggml/runtime/allocator.ts";

test("tensors with overlapping lifetimes never share memory, with any number of free blocks", async () => {
  const item = fc.record({ bytes: fc.integer({ min: 0, max: 5000 }), lifetime: fc.nat(400), reuses: fc.boolean() });
  const checkAllocations = (items, limit) => {
    const requests = [];
    for (const [first, { bytes, lifetime, reuses }] of items.entries()) {
      const overwrites = reuses ? requests.find(({ lastUse }) => lastUse === first) : undefined;
      requests.push({ bytes: overwrites?.bytes ?? bytes, firstUse: first, lastUse: first + lifetime, overwrites });
    }
    const { allocations, bufferSizes } = planAllocations(requests, 64, limit);
    const overlaps = requests.flatMap((a, i) =>
      requests.slice(0, i).filter((b, j) => {
        const [p, q] = [allocations[i], allocations[j]];
        const overlap =
          p.bufferIndex === q.bufferIndex && p.offset < q.offset + b.bytes && q.offset < p.offset + a.bytes;
        return overlap && b.lastUse >= a.firstUse && a.overwrites !== b;
      }),
    );
    expect(overlaps).toEqual([]);
    expect(
      allocations.every(
        ({ bufferIndex, offset }, i) => offset % 64 === 0 && offset + requests[i].bytes <= bufferSizes[bufferIndex],
      ),
    ).toBe(true);
  };
  const items = fc.array(item, { maxLength: 700, size: "max" });
  await fc.assert(fc.property(items, fc.constantFrom(4096, 2 ** 48), checkAllocations), { seed: 1, numRuns: 20 });
});

test("a chain of tensors needs the memory of two", () => {
  const requests = Array.from({ length: 100 }, (_, first) => ({ bytes: 640, firstUse: first, lastUse: first + 1 }));
  expect(planAllocations(requests, 64, 2 ** 48).bufferSizes).toEqual([1280]);
});
