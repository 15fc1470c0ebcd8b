"""An ASGI app that serves an agent to web UIs, by the AG-UI protocol."""

from covo_fsm._support.extras import needs

with needs("ag-ui"):
    from covo_fsm.integrations.agui.app import AGUIApp
    from covo_fsm.integrations.agui.inbound import Caller, session_id

__all__ = ["AGUIApp", "Caller", "session_id"]
