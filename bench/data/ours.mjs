// node ours.mjs FILE: reads and de-duplicates the rows with the default settings.
import { dedupeRows } from "../../src/data/dedupe/dedupe.ts";
import { streamRows } from "../../src/data/read.ts";

const start = performance.now();
let keptCount = 0;
for await (const row of dedupeRows(streamRows(process.argv[2]))) if ("example" in row) keptCount++;
console.log(JSON.stringify({ seconds: (performance.now() - start) / 1000, kept: keptCount }));
