"""Problem + Target -> Plan. Pure: nothing here touches a device."""
