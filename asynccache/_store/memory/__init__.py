"""The stores in this process's memory. They follow the Lua scripts step for step."""
