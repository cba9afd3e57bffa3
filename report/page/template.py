TEMPLATE = """\
{% macro across(axis) %}
<div class="ticks across">
{% for place, label in axis.ticks %}<span style="left:{{ place }}%">{{ label }}</span>{% endfor %}
</div>
{% endmacro %}

{% macro plot(chart) %}
<section><h2>{{ chart.title }}</h2><div class="chart">
<div class="ticks names">{% for x, label in chart.marks.labels.items() %}
<span style="left:{{ x }}%">{{ label }}</span>{% endfor %}
</div><div class="plot">
<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="{{ chart.title }}">
<path class="grid" d="{% for y, _ in chart.y.ticks %}M0 {{ 100 - y }}H100{% endfor %}"/>
{% for name, places in chart.marks.lines.items() %}
<path class="mark {{ name }}" d="{% for x in places %}M{{ x }} 0V100{% endfor %}"/>
{% endfor %}
{% for name, path in chart.paths.items() %}<path class="{{ name }}" d="{{ path }}"/>{% endfor %}
</svg><div class="ticks">
{% for y, label in chart.y.ticks %}<span style="bottom:{{ y }}%">{{ label }}</span>{% endfor %}
</div></div>{{ across(chart.x) }}</div>
{% if chart.legend or chart.marks.lines %}<div class="legend">
{% for name, label in chart.legend.items() %}
<span><i class="{{ name }}"></i>{{ label }}</span>
{% endfor %}
{% for name in chart.marks.lines|sort %}
<span><i class="mark {{ name }}"></i>{{ name }}</span>
{% endfor %}
</div>{% endif %}
</section>
{% endmacro %}

{% macro tiles(found) %}
{% set mttf, hours = found.mttf_seconds, found.gpu_hours %}
<div class="tiles">
<div class="tile">Productive time (ETTR)
<b>{{ "≤ " if found.ettr_is_upper_bound }}{{ found.ettr|percent }}</b>
<small>of {{ found.wall_seconds|duration }}
{%- if found.seconds.queued %}; {{ found.ettr_without_queue|percent }} without queueing{% endif %}
{%- if found.seconds.discarded %}; {{ found.ettr_with_discarded|percent }} counting discarded steps
{%- endif %}
{%- if found.ettr_is_upper_bound %}; the script reports no steps{% endif %}</small></div>
<div class="tile">Lost
{% if found.dollars %}
<b>{{ found.dollars.lost|dollars }}</b><small>of {{ found.dollars.paid|dollars }}:
{{ hours.lost|amount }} {{ words.hours_unit(found) }}, spares included</small>
{% else %}
<b>{{ hours.lost|amount }} <small style="display:inline">{{ words.hours_unit(found) }}</small></b>
<small>of {{ hours.paid|amount }} paid for, with spares</small>
{% endif %}
</div>
<div class="tile">Use of the peak (MFU)<b>{{ found.mfu|percent }}</b><small>
{% if found.mfu %}per step on {{ words.devices(found) }};
{{ found.mfu_end_to_end|percent }} end to end
{% else %}no FLOP count or no peak is known{% endif %}</small></div>
<div class="tile">Time between failures<b>{{ words.mttf_value(mttf) }}</b>
<small>{{ "95% interval " if mttf.estimate }}{{ words.mttf_range(mttf) }}</small></div>
</div>
{% endmacro %}

{% macro breakdown(found) %}
{% set spent = found.seconds|dictsort(by="value", reverse=true)|selectattr(1)|list %}
<section><h2>Where the time went</h2><div class="bar">
{% for name, seconds in spent %}
<span class="{{ name }}" style="width:{{ 100 * seconds / found.wall_seconds }}%"
 title="{{ words.LABELS[name] }}"></span>
{% endfor %}
</div><table>
{% for name, seconds in spent %}
<tr><td><i class="{{ name }}"></i>{{ words.LABELS[name] }}</td>
<td class="words">{{ words.MEANINGS[name] }}</td>
<td>{{ seconds|duration }}</td>
<td>{{ "%.2f"|format(100 * seconds / found.wall_seconds) }}%</td></tr>
{% endfor %}
</table>
{% if found.stopped_seconds %}
<small class="soft">{{ found.stopped_seconds|duration }} stopped as asked is left out.</small>
{% endif %}
</section>
{% endmacro %}

{% macro lanes(timeline, incidents, id) %}
<section><h2>Timeline</h2><div class="lanes">
{% for row in timeline.rows %}
<span>{{ row.name }}</span><div class="lane{{ ' crowded' if row.marks|length > 20 }}">
<svg viewBox="0 0 100 1" preserveAspectRatio="none">
{% if loop.first %}
<g id="{{ id }}"><rect class="productive" width="100" height="1"/>
{% for name, path in timeline.strip.items() %}<path class="{{ name }}" d="{{ path }}"/>{% endfor %}
</g>
{% else %}<use href="#{{ id }}"/>{% endif %}
{% for name, path in row.covers.items() %}<path class="{{ name }}" d="{{ path }}"/>{% endfor %}
</svg>
{% for number, place in row.marks.items() %}
<a href="#{{ id }}-{{ number }}" style="left:{{ place }}%"
 title="{{ describe(incidents[number].incident) }}">{{ number }}</a>
{% endfor %}
</div>
{% endfor %}
<span></span>{{ across(timeline.axis) }}</div><div class="legend">
{% for name, label in words.LABELS.items() if name in timeline.strip or name == "productive" %}
<span><i class="{{ name }}"></i>{{ label }}</span>
{% endfor %}
<span><i class="spare"></i>spare</span><span><i class="excluded"></i>excluded</span>
{% if timeline.other_nodes %}
<span>Not shown: {{ timeline.other_nodes|plural("node") }} with no more incidents than these.</span>
{% endif %}
</div></section>
{% endmacro %}

{% macro incidents(run, id) %}
<section><h2>{{ run.found.incidents|length|plural("incident") }}
{%- if run.found.incidents|length > run.incidents|length %}
: the {{ run.incidents|length }} that cost most{% endif %}</h2>
{% for number, each in run.incidents.items() %}
{% set incident = each.incident %}
<details id="{{ id }}-{{ number }}"{{ " open" if run.incidents|length <= 8 }}><summary>
<b>{{ number }}. {{ describe(incident) }}</b>: {{ ACTIONS[incident.action] }}
{% if incident.planned %}<span class="tag">planned</span>{% endif %}
{% if incident.rehearsed %}<span class="tag">rehearsed</span>{% endif %}
{% if incident.nodes %}
<span class="tag">excluded {{ incident.nodes|join(", ")|truncate(200) }}</span>
{% endif %}
<span class="cost">{{ each.downtime_seconds|duration }} down,
{{ words.steps_lost(each.steps_lost) }}</span></summary>
<pre>{{ incident.evidence|join("\\n")|truncate(run.evidence_limit, true) }}</pre>
<small class="soft">{{ incident.advice }}</small></details>
{% endfor %}
</section>
{% endmacro %}

{% macro starts(found) %}
{% set table, notes = words.starts(found, 50) %}
{% if table or notes %}<section><h2>Starts, by phase</h2>
{{ grid(table) if table }}
{% for note in notes %}<p class="soft"><small>{{ note|capitalize }}.</small></p>{% endfor %}
</section>{% endif %}
{% endmacro %}

{% macro grid(table) %}
<table><tr>{% for cell in table[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table[1:] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table>
{% endmacro %}

{% macro verdict(found) %}
{% set lines = words.verdict(found, 10) %}
{% if lines %}<section class="verdict {{ found.recovered_losses.verdict or "" }}">
<b>Verdict on the recovered losses.</b> {{ lines[0][0]|upper }}{{ lines[0][1:] }}.
{% for line in lines[1:] %}<p class="soft"><small>{{ line }}</small></p>{% endfor %}
</section>{% endif %}
{% endmacro %}

{% macro steering(interventions) %}
<section><h2>Steering</h2><table>
{% for name, each in interventions.items() %}
<tr><td><b>{{ name }}</b></td><td class="words">{{ each.describe() }}</td>
<td>{{ each.by }}</td><td>at {{ each.at|duration }}</td></tr>
{% endfor %}
</table></section>
{% endmacro %}

{% macro rates(title, rows) %}
<section><h2>Failures by {{ title }}</h2><table>
<tr><th>{{ title }}</th><th>failures</th><th>per 1,000 node-days</th></tr>
{% for name, rate in (rows.items()|list)[:10] %}
<tr><td>{{ name }}</td><td>{{ rate.failures }}</td>
<td>{{ rate.per_1000_node_days|amount if rate.per_1000_node_days else "-" }}</td></tr>
{% endfor %}
</table></section>
{% endmacro %}

{% macro reliability(found) %}
<div class="columns">
{% if found.failure_rates.failures %}{{ rates("cause", found.failure_rates.by_cause) }}{% endif %}
{% if found.failure_rates.by_node %}{{ rates("node", found.failure_rates.by_node) }}{% endif %}
{% if found.projected_mttf_seconds and found.device != "CPU" %}
<section><h2>MTTF projected to other sizes</h2><table>
<tr><th>GPUs</th><th>MTTF</th><th>95% interval</th></tr>
{% for mttf in found.projected_mttf_seconds %}
<tr><td>{{ mttf.gpus|amount }}</td><td>{{ words.mttf_value(mttf) }}</td>
<td>{{ words.mttf_range(mttf) }}</td></tr>
{% endfor %}
</table></section>
{% endif %}
</div>
{% endmacro %}
<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ runs|join(", ", "name") }} · Outlast</title><style>{{ style|safe }}</style></head>
<body><main>
{% if table %}
<article><h1>{{ runs|length }} runs compared</h1><section>{{ grid(table) }}</section>
{{ plot(losses) if losses }}</article>
{% endif %}
{% for run in runs %}
{% set found, id = run.found, "run%d"|format(loop.index) %}
<article><h1>{{ run.name }}</h1>
<p class="soft">{{ found.state|capitalize }} at
{{- " an unknown step" if found.steps is none else " step " ~ words.steps(found.steps) }}
{%- if found.forked_from %} · forked from {{ found.forked_from.source }}
at step {{ "{:,}".format(found.forked_from.step) }}{% endif %}
{%- if found.tokens %} · {{ found.tokens|si }} tokens{% endif %}
{%- if found.tokens_per_second %} · {{ found.tokens_per_second|si }} tokens/s{% endif %}
{%- if found.loss is not none %} · loss {{ "%.4f"|format(found.loss) }}{% endif %}
 · {{ found.ranks|plural("rank") }}{% if found.device %} on {{ found.device }}{% endif %}
 · {{ "simulated" if "assumptions" in found else "measured" }}</p>
{{ tiles(found) }}
{{ verdict(found) if "assumptions" not in found }}
<section class="advice"><b>What to change.</b> {{ words.advice(found) }}</section>
{% if found.wall_seconds %}{{ breakdown(found) }}{{ lanes(run.timeline, run.incidents, id) }}
{% endif %}
<div class="columns charts">{% for chart in run.charts %}{{ plot(chart) }}{% endfor %}</div>
{{ starts(found) if "assumptions" not in found }}
{{ steering(run.interventions) if run.interventions }}
{{ incidents(run, id) if run.incidents }}
{{ reliability(found) }}
{% if "assumptions" in found %}
<section><h2>Assumptions</h2><p>Failures: {{ found.assumptions.failures }}.</p><table>
{% for name, cost in found.assumptions.costs.items() %}
<tr><td>{{ name }}</td><td class="words">{{ cost.source }}</td>
<td>{{ cost.seconds|amount }} s</td></tr>
{% endfor %}
</table></section>
{% endif %}
<p class="soft" style="margin-top:14px"><small>
ETTR is the time spent on steps that were kept, over the wall time. Of the time that was paid for,
{{ "at most " if found.ettr_is_upper_bound }}{{ found.paid_share|percent }} was productive.
{% if found.mfu %}MFU is by the {{ words.mfu_basis(found) }}.
{% endif %}
{% if found.hfu %}Counting full attention it is {{ found.mfu_full_attention|percent }};
counting recomputed activations, the hardware's utilisation is {{ found.hfu|percent }}.{% endif %}
</small></p></article>
{% endfor %}
</main></body></html>
"""
