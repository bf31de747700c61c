import { expect, test, vi } from "vitest";
import { write } from "../../src/index.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { expectError } from "../expect-error.ts";

test("a thing is opened once, but one that failed to open is tried again", async () => {
  const [registry, close] = [new ModelRegistry(), vi.fn(async () => {})];
  const open = vi.fn(async () => ({ close })).mockRejectedValueOnce(new Error("offline"));
  await expect(registry.getOrOpen("key", open)).rejects.toThrow("offline");
  expect(await registry.getOrOpen("key", open)).toBe(await registry.getOrOpen("key", open));
  await registry.close();
  expect([open.mock.calls.length, close.mock.calls.length]).toEqual([2, 1]);
});

test.each([{ threads: 0 }, { device: "gpu" }, { thread: 2 }])("local: %j is bad input", async (local) => {
  const writing = write({ prompt: "A poem", model: "./no-such-model", local: local as object });
  await expectError(writing, "ERR_INVALID_SETTING", /^local: /);
});
