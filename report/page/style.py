STYLE = """
:root {
  color-scheme: light dark;
  --page: #f6f7f9; --card: #fff; --ink: #1a2230; --soft: #5b6678; --rule: #e2e6ec;
  --accent: #2563c9; --tint: #eaf1fd; --bad: #c9332b; --spare: #d9dee6; --excluded: #5e2530;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #11151c; --card: #1a202a; --ink: #e6eaf0; --soft: #9aa5b5; --rule: #2c3442;
    --accent: #74a7fa; --tint: #1b2a44; --bad: #ff7b72; --spare: #3a4454; --excluded: #5e2530;
  }
}
.productive { --c: #2f9e74 } .queued { --c: #9aa5b5 } .startup { --c: #6aa5e8 }
.undetected { --c: #d9453c } .restart { --c: #f0a030 } .recomputed { --c: #a266d9 }
.saving { --c: #2b5fb8 } .data { --c: #e07fb0 } .evaluation { --c: #46c5d4 } .down { --c: #8a5a44 }
.discarded, .rewind { --c: #b5a02a } .incident { --c: var(--bad) }
.suspended { --c: #56607a } .change, .fork { --c: var(--soft) }
.spare { --c: var(--spare) } .excluded { --c: var(--excluded) } .absent { --c: var(--card) }
.kept, .run0 { --c: var(--accent) } .undone, .run3 { --c: #a266d9 } .run1 { --c: #f0a030 }
.run2 { --c: #2f9e74 } .run4 { --c: #d9453c } .run5 { --c: #46c5d4 }

* { box-sizing: border-box }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.5 system-ui, sans-serif }
main { max-width: 1120px; margin: auto; padding: 28px 24px 48px }
h1 { margin: 0; font-size: 26px; line-height: 1.25; overflow-wrap: anywhere }
h2 { margin: 0 0 12px; font-size: 16px }
p { margin: 4px 0 } article + article { margin-top: 48px }
.soft, th, .ticks, .legend { color: var(--soft) } small, th, .legend, .ticks { font-size: 13px }
section, .tile { background: var(--card); border: 1px solid var(--rule); border-radius: 10px }
section { margin-top: 14px; padding: 16px 20px; min-width: 0; overflow-x: auto }
.tiles, .columns { display: grid; gap: 0 14px }
.tiles { margin-top: 16px; gap: 14px; grid-template-columns: repeat(auto-fit, minmax(230px, 1fr)) }
.columns { grid-template-columns: repeat(auto-fit, minmax(300px, 1fr)) }
@media (min-width: 720px) {
  .charts { grid-template-columns: 1fr 1fr } .charts > :first-child { grid-column: 1 / -1 }
}
.tile { padding: 12px 20px } .tile b { display: block; font-size: 28px; line-height: 1.3 }
.tile small { display: block; color: var(--soft); line-height: 1.35 }
.advice { background: var(--tint); border-color: transparent; padding: 12px 20px }
.verdict { padding: 12px 20px } .verdict.failed { border: 2px solid var(--bad); color: var(--bad) }

table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th { font-weight: 500 } td, th { padding: 4px 0 4px 14px; text-align: right }
td { border-top: 1px solid var(--rule) } tr > :first-child { padding-left: 0; text-align: left }
td { white-space: nowrap } .words { text-align: left; color: var(--soft); white-space: normal }
i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 3px;
  background: var(--c) }
.bar { display: flex; height: 26px; margin-bottom: 10px; border-radius: 6px; overflow: hidden }
.bar span { background: var(--c) }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; margin-top: 8px }

.lanes { display: grid; grid-template-columns: fit-content(25%) 1fr; gap: 6px 14px }
.lanes > span { font-size: 13px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.lane { position: relative; height: 20px } path, rect { fill: var(--c) }
svg { display: block; width: 100%; height: 100% }
.lane svg { border-radius: 4px }
.lane a { position: absolute; top: 1px; min-width: 18px; translate: -50%; border-radius: 9px;
  font: 600 11px/18px system-ui, sans-serif; text-align: center; text-decoration: none;
  background: var(--ink); color: var(--card) }
.lane.crowded a { top: -3px; min-width: 0; width: 4px; height: 7px; font-size: 0 }
.ticks span { position: absolute; white-space: nowrap }
.across { position: relative; height: 20px } .across span { translate: -50% }
.plot { position: relative; height: 150px } .chart { padding: 0 8px 0 34px }
.plot .ticks span { right: calc(100% + 6px); translate: 0 50% }
.plot svg { overflow: visible } .chart .across { margin-top: 5px }
.plot path { fill: none; stroke: var(--c); stroke-width: 1.5; stroke-linecap: round;
  stroke-linejoin: round; vector-effect: non-scaling-stroke }
.plot .discarded { stroke-width: 6 } .plot .undone { stroke-width: 3.5 }
.plot .grid { stroke: var(--rule); stroke-width: 1 }
.plot .incident { stroke-width: 1; stroke-dasharray: 2 4 }
.plot .change, .plot .fork { stroke-width: 1; stroke-dasharray: 7 4 }
i.mark { width: 0; height: 12px; border-radius: 0; background: none;
  border-left: 2px dashed var(--c) }
i.incident { border-left-style: dotted } i.rewind { border-left-style: solid }
.names { position: relative; height: 18px; color: var(--ink); font: 600 11px system-ui, sans-serif }
.names span { translate: -0.6em }

details { padding: 8px 0; border-top: 1px solid var(--rule) } details:target { color: var(--bad) }
summary { cursor: pointer } summary .cost { float: right; color: var(--soft) }
.tag { padding: 1px 8px; border-radius: 9px; background: var(--tint); font-size: 12px }
pre { margin: 8px 0 4px; padding: 8px 12px; border-radius: 6px; background: var(--page);
  font-size: 12.5px; white-space: pre-wrap; overflow-wrap: anywhere }
"""
