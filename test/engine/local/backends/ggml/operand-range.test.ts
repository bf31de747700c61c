import { expect, onTestFinished, test, vi } from "vitest";
import { loadLibrary } from "../../../../../src/engine/local/backends/ffi.ts";
import { GgmlBackend } from "../../../../../src/engine/local/backends/ggml/backend.ts";
import { Device, listDevices } from "../../../../../src/engine/local/backends/ggml/runtime/device.ts";
import { LocalEngine } from "../../../../../src/engine/local/engine.ts";
import { expectError } from "../../../../expect-error.ts";
import {
  createRandomTokens,
  createSequence,
  createTinyFiles,
  FULL,
  flattenRows,
  getRelativeError,
  LORA,
  openTestEngine,
  openTestPolicy,
  readGradients,
} from "../../helpers.ts";

/** A CPU whose matmul, like Metal's, rounds both operands to f16 unless the first is bf16. */
async function createRoundingEngine(roundsOperandsToF16) {
  const { ggml } = (await openTestEngine({ device: "cpu" })).backend.device;
  const device = new Device(
    ggml,
    listDevices(ggml).find(({ kind }) => kind === "cpu"),
    { threadCount: 1, disabledOps: ["OUT_PROD"] },
  );
  Object.assign(device, { halfType: "bf16", roundsOperandsToF16 });
  const addOp = device.context.op.bind(device.context);
  const F16 = 1;
  const spy = vi.spyOn(device.context, "op").mockImplementation((name, args) => {
    if (name !== "mul_mat" || args[0].type !== "f32") return addOp(name, args);
    return addOp(name, [addOp("cast", [args[0], F16]), args[1]]);
  });
  onTestFinished(() => spy.mockRestore());
  return new LocalEngine(new GgmlBackend(device), { precision: "auto" });
}

test.each([LORA, FULL])("$mode: small gradients survive a matmul that rounds to f16", async (tuning) => {
  const files = await createTinyFiles();
  async function computeGradient(setup) {
    const policy = await openTestPolicy(files, { tuning }, setup);
    await policy.backward([createSequence(createRandomTokens(5), createRandomTokens(30, 1))], () => -1e-8);
    return flattenRows(Object.values(await readGradients(policy)));
  }
  const expected = await computeGradient({ device: "cpu" });
  expect(
    getRelativeError(await computeGradient({ engine: await createRoundingEngine(false) }), expected),
  ).toBeGreaterThan(0.5);
  expect(getRelativeError(await computeGradient({ engine: await createRoundingEngine(true) }), expected)).toBeLessThan(
    0.02,
  );
});

test("a library load error names the path and the system requirement", () => {
  expectError(() => loadLibrary(import.meta.filename, "macOS 14"), "ERR_UNSUPPORTED", import.meta.filename, "macOS 14");
});
