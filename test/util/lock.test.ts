import { existsSync, mkdirSync, utimesSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { withBlockingLock, withExclusiveLock } from "../../src/util/lock.ts";
import { expectError } from "../expect-error.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";

const createLockOptions = async () => join(await createTemporaryDirectory(), "new", "lock");

test("a second writer is rejected while the first is alive, and a failure frees the lock", async () => {
  const options = { path: "out", resourceKind: "export", lockfilePath: await createLockOptions() };
  const nested = withExclusiveLock(options, () => withExclusiveLock(options, async () => {}));
  await expectError(nested, "ERR_OUTPUT_CONFLICT", "out", "export");
  expect(existsSync(options.lockfilePath)).toBe(false);
});

test("a killed writer's lock is waited for, not rejected", async () => {
  const lockfilePath = await createLockOptions();
  mkdirSync(lockfilePath, { recursive: true });
  const expireLock = () => utimesSync(lockfilePath, 0, 0);
  expect(
    await withExclusiveLock(
      { path: "out", resourceKind: "export", lockfilePath, onProgress: expireLock },
      async () => 7,
    ),
  ).toBe(7);
});

test("those who fill a cache take turns, and one who waits says so", async () => {
  const [lockfilePath, log] = [await createLockOptions(), []];
  let second: Promise<unknown>;
  await withBlockingLock({ lockfilePath, waiting: "first waits" }, async () => {
    const event = await new Promise((onProgress) => {
      second = withBlockingLock({ lockfilePath, waiting: "second waits", onProgress }, async () => log.push("second"));
    });
    log.push(event, "first");
  });
  await second;
  expect(log).toEqual([{ type: "info", message: "second waits" }, "first", "second"]);
});
