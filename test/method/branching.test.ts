import * as fc from "fast-check";
import { expect, test } from "vitest";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import { branch, isValidCandidate } from "../../src/method/branching.ts";
import { createEmbeddingSelector, ngramSelector, noSelector } from "../../src/method/selectors.ts";
import { range } from "../../src/util/numbers.ts";
import { createRandom } from "../../src/util/random.ts";
import { SEEDED } from "./helpers.ts";

const createCandidate = (text: string) => ({ text, units: text.split(" "), closed: !text.endsWith("…") });

/** A plan is the list of its texts. */
function createPlanner(textOf: (aspect: number, parent: number, child: number) => string) {
  return {
    start: [],
    unitsOf: (text) => text.split(" "),
    pin: (plan, _aspect, text) => [...plan, text],
    propose: async (parents, _aspect, count) =>
      parents.map((plan, parent) =>
        range(count).map((child) => {
          const text = textOf(plan.length, parent, child);
          return { ...createCandidate(text), state: [...plan, text] };
        }),
      ),
  };
}

const createSettings = (aspects: number, more = {}) => ({
  aspects: DEFAULT_ASPECTS.slice(0, aspects),
  groupSize: 2,
  branchFactor: 4,
  selector: ngramSelector,
  ...more,
});

test("the first aspect goes by the fraction of new n-grams, and later ones by their number", async () => {
  const first = ["aa bb cc dd", "aa bb cc dd ee ff gg hh ii", "ww xx yy zz", "aa bb cc ee"];
  const later = [
    ["kk ll mm nn", "pp qq rr ss tt uu vv"],
    ["pp qq rr ss", "pp qq rr ss ab cd"],
  ];
  const { plans, rounds } = await branch(
    createPlanner((aspect, parent, child) => (aspect === 0 ? first[child] : later[parent][child])),
    createSettings(2),
  );
  expect(rounds.map(({ candidates }) => candidates.map(({ score }) => score))).toEqual([
    [1, 15 / 21, 1, 3 / 6],
    [6, 9, 0, 6],
  ]);
  expect(plans).toEqual([
    [first[0], later[0][1]],
    [first[2], later[1][1]],
  ]);
});

test("the embedding selector takes the farthest point from the first valid candidate, and embeds each once", async () => {
  const texts = ["at an angle of 170 …", ...[0, 10, 80, 160].map((degrees) => `at an angle of ${degrees}`)];
  const embedded = [];
  const selector = createEmbeddingSelector(async (texts) => {
    embedded.push(...texts);
    const angles = texts.map((text) => (Number(text.split(" ")[4]) * Math.PI) / 180);
    return angles.map((angle) => Float32Array.of(Math.cos(angle), Math.sin(angle)));
  });
  const planner = createPlanner((_aspect, _parent, child) => texts[child]);
  const { rounds } = await branch(planner, createSettings(1, { groupSize: 3, branchFactor: 5, selector }));
  expect(rounds[0].kept).toEqual([1, 4, 3]);
  expect(embedded).toEqual(texts.slice(1));
});

test.each([
  ["one two three four", true],
  ["one two three four …", false],
  ["a b c d e", false],
  ["one two three four one", false],
  ["a\n\n b\n c\n d\n e", false],
])("%j is valid: %s", (text, valid) => {
  expect(isValidCandidate(createCandidate(text))).toBe(valid);
});

test("any branching keeps G plans, one child of each parent, and an invalid one only for lack of others", async () => {
  const sizes = fc.record({
    groupSize: fc.integer({ min: 1, max: 6 }),
    branchFactor: fc.integer({ min: 6, max: 16 }),
    perParent: fc.option(fc.integer({ min: 1, max: 16 }), { nil: undefined }),
    selector: fc.constantFrom(ngramSelector, noSelector),
  });
  const property = fc.property(sizes, fc.nat(), async (sizes, seed) => {
    const random = createRandom(seed);
    const planner = createPlanner(() =>
      range(5)
        .map(() => `w${Math.floor(9 * random())}`)
        .join(" "),
    );
    const { plans, rounds } = await branch(planner, createSettings(3, sizes));
    const { groupSize, branchFactor, perParent = Math.ceil(branchFactor / groupSize) } = sizes;
    expect(rounds.map((r) => r.candidates.length)).toEqual([
      branchFactor,
      groupSize * perParent,
      groupSize * perParent,
    ]);
    expect(plans).toEqual(range(groupSize).map((i) => rounds.map((r) => r.candidates[r.kept[i]].text)));
    for (const [depth, { candidates, kept }] of rounds.entries()) {
      expect(new Set(kept).size).toBe(groupSize);
      expect(kept.map((i) => candidates[i].parent)).toEqual(range(groupSize).map((i) => (depth ? i : 0)));
      const rejected = candidates.filter(({ valid }, i) => valid && !kept.includes(i)).map(({ parent }) => parent);
      expect(kept.filter((i) => !candidates[i].valid && rejected.includes(candidates[i].parent))).toEqual([]);
    }
  });
  await fc.assert(property, { ...SEEDED, numRuns: 60 });
});

test("more text to compare with never raises an n-gram score, and a copy scores 0", async () => {
  const any = fc.array(fc.nat(3), { maxLength: 12 }).map((units) => ({ text: "", units }));
  const property = fc.property(any, fc.array(any), any, fc.boolean(), (own, others, more, first) => {
    const score = (...added) => ngramSelector([own], [...others, ...added], { first })[0];
    expect(score(more)).toBeLessThanOrEqual(score());
    expect(score({ ...own })).toBe(0);
  });
  await fc.assert(property, SEEDED);
});

test("a pinned aspect is shared, and the plans fork at the next", async () => {
  const planner = createPlanner((_aspect, _parent, child) => `this is child ${child}`);
  const { plans } = await branch(planner, createSettings(2, { pinned: { goal: "fixed" } }));
  expect(plans).toEqual([0, 1].map((child) => ["fixed", `this is child ${child}`]));
});

test("a selector that gives no score for each candidate is rejected", async () => {
  const planner = createPlanner(() => "one two three four");
  await expect(branch(planner, createSettings(1, { selector: () => [1] }))).rejects.toThrow("one finite number");
});
