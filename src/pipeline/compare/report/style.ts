import { Html } from "./html.ts";

export const STYLE = new Html(`
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --soft: #59636e; --rule: #dde2e7; --card: #f6f8fa;
  --mark: #ffe9a3; --warn: #8a4b00;
  --c0: #5f6b7a; --c1: #0a6ed1; --c2: #cf5200; --c3: #00855f; --c4: #a244c4; --c5: #c62a5b; --c6: #8a7500; --c7: #00859e }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181d; --ink: #e6eaee; --soft: #9da7b2; --rule: #30373f; --card: #1c2229; --mark: #5a4712; --warn: #f0b45c;
    --c0: #a3adba; --c1: #5cabff; --c2: #ff9552; --c3: #3fcf9f; --c4: #d190ee; --c5: #ff7ba2; --c6: #d9c04a; --c7: #4fd0e6 }
}
${[0, 1, 2, 3, 4, 5, 6, 7].map((i) => `.c${i} { --series: var(--c${i}) }`).join(" ")}
body { margin: 0 auto; padding: 2rem 1.25rem 4rem; max-width: 72rem; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: break-word }
h1 { margin: 0 0 .5rem; font-size: 1.6rem }
h2 { margin: 2.5rem 0 .5rem; padding-bottom: .3rem; border-bottom: 1px solid var(--rule); font-size: 1.25rem }
h3 { margin: 1.5rem 0 .4rem; font-size: 1rem }
small, .note, td small { color: var(--soft); font-size: .85rem; font-weight: 400 }
.warning { color: var(--warn); margin: .3rem 0; font-size: .9rem }
.scroll { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .4rem .7rem; text-align: right; vertical-align: top; white-space: nowrap; border-top: 1px solid var(--rule) }
thead th { border-top: 0; color: var(--soft); font-size: .85rem }
th:first-child { padding-left: 0; text-align: left }
.difference > * { padding-top: 0; border-top: 0; color: var(--soft); font-size: .85rem; font-weight: 400 }
.difference th:first-child { padding-left: 1.1rem }
.difference b { color: var(--ink) }
.run { margin-right: 1rem; font-weight: 600 }
.run::before { content: ""; display: inline-block; width: .7rem; height: .7rem; margin-right: .4rem; border-radius: 50%;
  background: var(--series) }
.charts, .drafts { display: grid; gap: 1rem 1.5rem; grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)) }
.drafts { grid-template-columns: repeat(auto-fit, minmax(min(16rem, 100%), 1fr)); margin: .75rem 0 }
figure { margin: 0 } figcaption { font-size: .9rem; font-weight: 600 }
svg text { fill: var(--soft); font-size: 11px } svg path { fill: none } circle { fill: var(--series) }
.grid { stroke: var(--rule) } .bar { stroke: var(--series); stroke-width: 1.5; opacity: .6 }
.line { stroke: var(--series); stroke-width: 1.8; stroke-linecap: round; stroke-linejoin: round }
details { margin: .5rem 0 } summary { cursor: pointer }
.draft { margin: .5rem 0; padding: .6rem .75rem; max-height: 18rem; overflow-y: auto; border-radius: 6px;
  background: var(--card); white-space: pre-wrap; font-size: .9rem }
mark { background: var(--mark); color: var(--ink); border-radius: 2px }
`);
