// node ours.mjs FILE: what `dpwriter diversity` does, its bootstrap intervals included.
import { diversity } from "../../src/eval/diversity.ts";

const start = performance.now();
const { metrics } = await diversity({ texts: process.argv[2] });
const values = Object.entries(metrics).map(([name, { value }]) => [name, value]);
console.log(JSON.stringify({ seconds: (performance.now() - start) / 1000, ...Object.fromEntries(values) }));
