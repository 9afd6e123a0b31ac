"""A Host in a program that has set up OpenTelemetry."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.host import Host, until


class TracedHost(Host):
    def __init__(self):
        super().__init__()
        self._exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        trace.set_tracer_provider(provider)

    def open(self, *args):
        with trace.get_tracer("engine").start_as_current_span("request"):
            super().open(*args)

    def spans(self, count):
        def ours():
            return [span for span in self._exporter.get_finished_spans() if span.name != "request"]

        until(lambda: len(ours()) == count, "the spans")
        return [
            {
                **span.attributes,
                "name": span.name,
                "trace": hex(span.context.trace_id),
                "events": [event.name for event in span.events],
                "links": len(span.links),
                "error": span.status.description,
            }
            for span in ours()
        ]
