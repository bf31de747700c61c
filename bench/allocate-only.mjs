// NODE_OPTIONS='--import ./bench/allocate-only.mjs' npm run bench -- --only 4b-q4 --rounds 1
// Gives a large workload's peak memory in minutes: a graph of over 1 GB has all its memory written, and is not computed.
import { Device } from "../src/engine/local/backends/ggml/runtime/device.ts";
import { sum } from "../src/util/numbers.ts";

const { compute } = Device.prototype;
const written = new WeakSet();

Device.prototype.compute = async function (...args) {
  const { buffers } = this.workspace;
  if (sum(buffers.map(({ size }) => size)) < 1e9) return compute.apply(this, args);
  for (const buffer of buffers.filter((buffer) => !written.has(buffer))) {
    this.ggml.backend_buffer_clear(buffer.pointer, 0);
    written.add(buffer);
  }
};
