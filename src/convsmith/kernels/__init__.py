"""Problem + Target -> Program. Pure: nothing here touches a device."""
