import { range } from "../../../../util/numbers.ts";
import type { Device } from "./runtime/device.ts";
import { Graph } from "./runtime/graph.ts";
import { DeviceTensorStore } from "./runtime/store.ts";

/** The minimum time in seconds, over 10 runs, of a matmul of a 16-bit [1024, outputSize] weight. */
function timeMatmul(device: Device, outputSize: number, tokenCount: number): Promise<number> {
  return device.withLock(async () => {
    const store = new DeviceTensorStore(device, [
      { name: "weight", type: device.halfType, shape: [1024, outputSize] },
      { name: "x", type: "f32", shape: [1024, tokenCount] },
    ]);
    const g = new Graph(device);
    g.addOutput(g.matmul(store.get("weight"), store.get("x")));
    let minSeconds = Number.POSITIVE_INFINITY;
    for (const _ of range(10)) {
      const start = performance.now();
      await g.run();
      minSeconds = Math.min(minSeconds, (performance.now() - start) / 1000);
    }
    store.free();
    return minSeconds;
  });
}

export async function measureGigaflops(device: Device): Promise<number> {
  return (2 * 1024 * 3072 * 256) / (await timeMatmul(device, 3072, 256)) / 1e9;
}

/** The rate at which weights are read from memory, which bounds decoding speed. */
export async function measureWeightsPerSecond(device: Device): Promise<number> {
  return (1024 * 65_536) / (await timeMatmul(device, 65_536, 4));
}
