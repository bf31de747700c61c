import type { Device } from "./runtime/device.ts";
import { Graph } from "./runtime/graph.ts";

/**
 * Sets `device.roundsOperandsToF16`. Metal's matmul and many of Vulkan's round f32 operands to f16 regardless of the
 * requested precision. ggml does not report this, so a matmul of values that underflow f16 detects it.
 */
export async function detectF16Operands(device: Device): Promise<void> {
  if (device.kind === "cpu" || device.roundsOperandsToF16 !== undefined) return;
  // Narrower matrices use a matrix-vector kernel, which keeps f32.
  const shape = [64, 64];
  device.roundsOperandsToF16 = await device.withLock(async () => {
    const g = new Graph(device);
    const result = g.addOutput(g.matmul(g.full(1, shape), g.full(1e-9, shape)));
    await g.run();
    return device.read(result, 1)[0] === 0;
  });
}
