import * as fc from "fast-check";
import { expect, test } from "vitest";
import { z } from "zod";
import { configSchema } from "../../src/pipeline/config/schema.ts";
import { checkSchema, validate, validateContent } from "../../src/util/validation.ts";
import { expectError } from "../expect-error.ts";

const schema = z.strictObject({
  count: z.int().positive().max(9).optional(),
  mode: z.enum(["lora", "full"]).optional(),
  names: z.array(z.string()).min(1).optional(),
  scorer: z.discriminatedUnion("type", [z.object({ type: z.literal("model") })]).optional(),
});

test.each([
  [{ count: 0 }, "count", "more than 0"],
  [{ count: 10 }, "at most 9", "received 10"],
  [{ count: "two" }, "number", '"two"'],
  [{ mode: "LoRA" }, "lora or full", '"LoRA"'],
  [{ names: [] }, "names", "at least 1 item"],
  [{ scorer: { type: "reward" } }, "scorer.type: expected model", '"reward"'],
  [{ colour: 1 }, "colour", "count, mode, names or scorer"],
])("the error for %j names the key and the values", (value, ...expected) => {
  expectError(() => validate(value, schema, "source"), "ERR_INVALID_SETTING", /^source: /, ...expected);
  expectError(() => validateContent(value, schema, "source"), "ERR_INVALID_FORMAT", ...expected);
});

test("a string that may be a secret is not quoted", () => {
  for (const secret of ["sk-0123456789abcdefghijklmnop", "https://a:b@c"]) {
    expect(checkSchema({ count: secret }, schema).violations[0].message).not.toContain(secret);
  }
});

test("no value of any config section gets one of zod's own messages", async () => {
  const keys = fc.constantFrom("type", "model", "url", "steps", "data", "prompts", "betas", "parts", "aspects", "x");
  const values = fc.anything({ key: keys, maxDepth: 2 });
  const property = fc.property(fc.constantFrom(...Object.keys(configSchema.shape)), values, (key, value) => {
    // `model` and `output` cannot both be set, so there is always a violation.
    for (const { message } of checkSchema({ [key]: value }, configSchema).violations) {
      expect(message).not.toMatch(/Invalid |Too (small|big)|Unrecognized|undefined/);
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 1000 });
});
